"""Batch jobs and their files. They all expire, so backups leave them out.

records.py    what is stored of a file, a job and a chunk of its rows
index.py      what files and jobs share: their ids, their listing and their expiry
files.py      adds, reads and deletes files
jobs.py       a job's life, from its creation through each commit of answers to its end
segments.py   the blobs that hold a job's rows and answers
"""
