"""What exists and where: the catalog, tenants, placement, blobs and adapter formats.

An adapter's way in, which `lorafleet_deployments/intake/deployment.py` leads:

formats/convert.py    writes the canonical file
garbage.py            reserves its digest, so that it is collected if the push fails
blobs.py              stores it
versions.py           names it in one transaction, with `aliases.py` and `audit.py`
catalog.py            finds it again by that name

`records.py` has the vocabulary. Each module that keeps keys in Redis lists them at its top.
"""
