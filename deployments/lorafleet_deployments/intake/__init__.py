"""Turns what a tenant pushes into the canonical form, and a stored version back into files.

In the order of a push:

deployment.py   the Serve deployment, which fetches the files, runs a job and stores the result
handover.py     says where the files wait; `base_files.py` keeps what jobs need of the bases
sources.py      selects and checks the files, and downloads from buckets; `hub.py` from the hub
jobs.py         describes each job, and runs it in `worker.py`, a process with limits
                that is forked from `forked_worker.py`
archives.py     unpacks a zip or a tar, if that is what was pushed
convert.py      leads the rest of the conversion:
upload.py         finds the weights among the files
readers/          sort their tensors by module, by the trainer's rules (`parsed_adapter.py`)
metadata/         checks the base that it was trained on, and reads its tokenizer and template
fold/             checks the tensors against the base, and makes a canonical update of each module

`export/` goes the other way.
"""
