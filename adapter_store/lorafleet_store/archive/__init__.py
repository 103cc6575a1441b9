"""Past days of usage and of the audit log, as Parquet files in the blob store.

archiver.py    decides when to move a day out of Redis
usage.py       moves a day of usage, and lists usage from both places
audit.py       does the same for the audit log
files.py       reads and writes the files, keeps their manifest, and paginates scans
journal.py     copies audit events to the blob store at once, before their day is archived
"""
