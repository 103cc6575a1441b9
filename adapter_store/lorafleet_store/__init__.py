"""Everything that a fleet stores, in Redis and in the blob store.

records.py            the records that all packages share: Base, Version, Content, Alias
names.py              the names that users choose, and references such as `support@canary`
option_types.py       the valid ranges of sampling options
database.py           the Redis connection, keys, transactions and pagination
audit.py              the audit log
catalog/              bases, adapters, versions and aliases
tenants/              tenants, API keys, rate limits and usage
batches/              batch jobs and their files
fleet/                what gateways and replicas tell each other: placement, load, warm adapters
blobs/                the blob store and its garbage collection
tensors/              the canonical adapter file, mixes and merges
archive/              past days of usage and audit events, as Parquet files
backup/               backup and restore
inventory.py          checks the catalog against the blob store
tenant_deletion.py    deletes a tenant and all that it owns

Each module that keeps keys in Redis lists them in its docstring, without the prefix `lorafleet:`.
"""
