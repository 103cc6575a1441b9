"""The vLLM engine, which uses only calls that vLLM 0.26 (for Gaudi) and 0.35 both have.

In the replica's process:

- `engine` takes requests and adapters, which `translation` and `adapters` put in vLLM's terms.
- `slot_layout` lists the modules that adapters may change.
- `load_throttle` spaces out the loads of adapters.
- `nan_recovery` keeps one request's overflow from failing others for good, on a Gaudi.
- `core_client` starts vLLM with the pool's `arguments` and the base's `overrides`, and calls it.
- `sizing` estimates its memory and chooses the number of slots, by `sharding` and `quantization`.

In vLLM's processes, which import these modules by name:

- Each has `log_relay`, which copies what vLLM logs to the fleet's log.
- The core runs `scheduler`, so that tenants share it by weight, and `structured_output`.
- Each worker runs `worker` and `lora_manager`, with `gaudi` on a Gaudi and `models` elsewhere.
- `cut_tokens` masks a shortened vocabulary there, and `speculation` checks drafts.
- `logprobs` gives each request the log-probabilities that it asked for.

Only the workers' modules import vLLM at the top, since its environment must be set first.
"""
