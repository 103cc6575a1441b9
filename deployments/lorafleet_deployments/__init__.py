"""The deployments that do the work behind a gateway: model replicas, and intake.

replica/      a model replica: its requests, and its cache of adapters
engines/      the built-in engine and vLLM
intake/       converts pushed adapters, and exports stored ones
models/       base models: their files, modules and families
text/         tokenizers, chat templates, JSON schemas, and the sandbox
fairness/     weighted fair sharing between tenants
runtime/      logs, traces, async streams and subprocesses
protocol.py   SamplingParams, the engine's requests and outputs, and its interface
config.py     the settings of a base and of a pool
hardware.py   the kinds of device
pinning.py    pins a base at its first start
"""
