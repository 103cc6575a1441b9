"""The formats that people save adapters in, and the one form they all become.

`convert.py` is the path. In its order:

    archives/      unpacks a zip or a tar, if that is what was pushed
    upload.py      finds the weights among the files
    containers/    lists their tensors, without loading them
    readers/       sorts those into a draft for each module (`draft.py`), by the trainer's rules
    trained_on/    compares the base that the files describe with the one that is served
    text/          reads the adapter's own tokenizer, chat template and stop tokens
    folding/       checks the drafts against the base, and makes an update of each (`update.py`)
    canonical.py   writes the updates as one file, which is all that replicas read

`export/` goes the other way.
"""
