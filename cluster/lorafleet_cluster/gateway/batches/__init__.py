"""Runs batch jobs. `management/batches.py` creates them, and `lorafleet_store/batches/` has them.

rows.py            reads a file of requests, and writes a row's result
fixed_versions.py  what a job's names stood for when it was created
sorting.py         a job's first task: sorts its rows by adapter and prompt, into chunks
runner.py          claims jobs' tasks for this gateway, in turns
chunk_run.py       runs one chunk, and commits its results as they come
answering.py       sends one row through the inference pipeline, as background work
"""
