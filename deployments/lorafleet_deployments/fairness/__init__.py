"""Weighted fair sharing of scarce resources between tenants.

- `policy` has the rules, with no I/O and no clock.
- `batch` applies them to an engine's KV cache and prefill budget.
- `semaphore` applies them to threads, processes and other work that cannot be preempted.
- `idle_turns` keeps background work from filling an event loop.

`replica.allocator` applies them to adapter slots, cache tiers and places in the batch.
docs/scheduling.md lists each resource with its rule.
"""
