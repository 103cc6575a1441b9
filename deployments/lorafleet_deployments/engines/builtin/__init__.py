"""The built-in engine: transformers' model definitions, run on our own kernels.

`engine` turns a request into a `sequence`, and hands it to the thread that runs `core`. At each
step `scheduler` chooses tokens and gives them pages of the `kv_cache`, `model_runner` computes
their logits, and `sampler` or `cuda_sampler` draws the next tokens, with their `logprobs`.

`model_runner` runs transformers' code with our `layers` swapped in, or a trace of that code from
`replay`. The layers share a `forward_context`, and end in `kernels`, where `reference` is the one
to read first. `support` lists the models that the engine accepts.
"""
