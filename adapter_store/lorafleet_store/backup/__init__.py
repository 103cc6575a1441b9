"""Backup and restore of a fleet.

snapshot.py      reads Redis's durable records from a running fleet, and defines their file
repository.py    the folder or bucket that holds snapshots, with the blobs and the archive
restore.py       fills an empty Redis and a blob store, and replays later revocations and deletions
"""
