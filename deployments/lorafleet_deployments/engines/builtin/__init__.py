"""The built-in engine: transformers' model definitions, run on our own kernels.

`engine` turns a request into a `sequence`, and hands it to the thread that runs `core`. At each
step `scheduler` chooses tokens, `kv_cache` gives them blocks from the `block_pool`, `model_runner`
computes their logits, and `sampler` or `cuda_sampler` draws the next tokens, with their `logprobs`.
To speculate, `drafter` adds those guesses of `prompt_lookup` that are worth their `step_costs`.

At start-up, `loader` reads the model, our `layers` are swapped in, and `tracing` records what it
does with one token, with help from `lowering`. `cache_layout` places the caches that this shows.
A quantized weight travels from the loader to the layers as a `quantized_tensor`.
Each step is then a `replay` of that trace for a `lora_batch`. It ends in `kernels`, where
`reference` is the one to read first.

An adapter comes in through the `adapter_reader`. For a pool that quantizes its base as it loads it,
`calibration` first runs the model once.

A model is served if it passes the rules in `support`, and `model_check` finds that its `miniature`
gives transformers' own logits. A `skeleton` shows what its caches take, without its weights.
"""
