"""vLLM behind the engine contract, through calls that vLLM 0.26 and 0.35 both have.

`startup` makes a `core` from the pool's `arguments`. A request goes from `engine` to `answers`,
which hands vLLM its `translation`. An adapter goes from `adapters` to each rank's `worker`.
In the core, `scheduler` has vLLM follow `batch`, so that tenants share it by weight.
"""
