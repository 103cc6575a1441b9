"""The catalog in Redis: pinned bases, and each tenant's adapters, versions and aliases.

reads.py            resolves names and lists adapters, and pins bases
push_states.py      remembers how the latest push to each name went
versions.py         adds, prunes and deletes versions
aliases.py          sets, rolls back and deletes aliases
storage_quota.py    reserves `stored_bytes` for the pushes under way

A push writes its canonical file (`tensors/canonical.py`), reserves the digest so that a failure
leaves no garbage (`blobs/garbage_collection.py`), stores the file (`blobs/store.py`), and then
commits the version, its alias and its audit event in one transaction (`versions.py`).
"""
