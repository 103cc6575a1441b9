"""A model replica: one engine, the requests that it runs and the adapters that it caches.

- `deployment` is the Ray Serve deployment that gateways call.
- `startup` reports how its start is going, and `compile_cache` spares it compiling again.
- `requests` has a request's whole path, in `RequestRunner.generate`.
- `adapter_cache` brings an adapter from the blob store to disk, to memory and to a slot.
- `allocator` decides admission, eviction and preemption, for each tier and for the batch.
- `prefetch` warms adapters before they are asked for, and drops deleted ones.
- `reporting` tells gateways and the autoscaler what the replica holds and how busy it is.
"""
