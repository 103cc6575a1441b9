"""Which adapters a replica keeps in its slots, in memory and on disk.

Begin at `Residency.hold` in `tiers.py`. Each tier is a `Cache`, whose `Ledger` decides by `Heat`.
"""
