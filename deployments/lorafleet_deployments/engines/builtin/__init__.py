"""The built-in engine: transformers' model definitions, run on our own kernels.

A request goes from `engine` to the thread of `runner`, as a `sequence`. At each step `scheduler`
chooses tokens, `model` computes their logits, and `logits_processor` and `sampler` draw the next ones.
`model` runs transformers' code with the stand-ins of `layers`, or a recording of that from
`replay`. Both end in `kernels`, where `reference` is the one to read first.

An adapter goes from `adapters` to `Model.pack`, and each of the `layers` takes its share.
"""
