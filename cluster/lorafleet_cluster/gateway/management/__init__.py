"""Management verbs: plain functions with their permission checks, for any transport to mount.

verbs.py       what a verb is, and how to add one
arguments.py   the ranges of their numbers and times
adapters.py    verbs on adapters, versions and aliases: push, pull, promote, roll back, prune
tenants.py     verbs on tenants and API keys, and the listings of usage and audit events
fleet.py       verbs on bases and replicas: status, keep warm, cordon
batches.py     verbs on batch jobs and their files
batch_files.py receives and streams those files
push.py        runs pushes and merges; `push_tracker.py` sees each to its end
upload.py      receives the files of a push; `push_request.py` checks what it says before them
pull.py        streams a version as files
warmup.py      brings adapters to replicas ahead of their requests
"""
