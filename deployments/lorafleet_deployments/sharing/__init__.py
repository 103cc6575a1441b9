"""How tenants share what is scarce. docs/scheduling.md lists each resource with its rule.

`shares` has the rules, with no I/O and no clock. `batch` applies them to an engine's KV cache and
prompts, `turns` to threads and processes, and `lorafleet_deployments/residency/ledger.py` to places, slots
and caches.
"""
