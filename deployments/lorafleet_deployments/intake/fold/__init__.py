"""Checks a parsed adapter against its base, and folds it into canonical updates.

To fold is to work the trainer's scale, DoRA's norms and PiSSA's residual into plain factors.

checks.py          refuses what does not fit the base, by names and shapes alone
module_map.py      finds where in the base each of the trainer's modules lies
unused.py          accounts for the tensors that no engine applies
adapter.py         folds module by module, and splits and joins the updates of fused layers
module.py          the arithmetic of one module
added_tokens.py    tells whether the adapter can do without the tokens that it adds
"""
