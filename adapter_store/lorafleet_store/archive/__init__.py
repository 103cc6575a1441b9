"""Closed days of usage and of the audit log, as Parquet files in the blob store.

files.py       names, reads and writes the files, and lists them in Redis
usage.py       moves a day of the ledger, and lists usage from both places
audit.py       the same for the audit log
listing.py     cuts a long listing into pages
archiver.py    decides when to move
"""
