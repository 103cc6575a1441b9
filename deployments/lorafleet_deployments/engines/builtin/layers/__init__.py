"""Replacements for the layers of a transformers model that adapters change or our kernels run.

A layer's `forward` is called once, to record itself in the trace. `swap` puts them all in a model.
`linear`, `norm`, `experts` and `vocabulary` are what adapters change. `attention` and `mixers` are
where tokens meet, through the caches.
"""
