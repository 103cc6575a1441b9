"""Backs a fleet up, and restores it.

file.py          the file that holds all of Redis's durable records
taking.py        reads them from a running fleet
repository.py    the folder or bucket that holds those files, with the blobs and the archive
sources.py       finds a backup, and the blob stores that know what came after it
restoring.py     fills an empty Redis and a blob store from those
replay.py        applies what was revoked, suspended, deleted or numbered since
"""
