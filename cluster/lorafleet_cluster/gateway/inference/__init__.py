"""The path of a generation request, from a parsed request to events.

    pipeline.py            the whole path: resolve, preprocess, admit, route, postprocess, meter
    preprocess.py          defaults, tokenizing, limits, and the engine's requests
    admission.py           quotas and billing for one request
    postprocess.py         from an engine's tokens to the parts of an answer

Those use:

    tokenizer.py           tokenizers and chat templates; a tenant's run in `sandbox_pool.py`
    detokenizer.py         incremental detokenizing, and stop strings
    reasoning.py           thinking models' switches and tags
    structured_output.py   which JSON schema and tool parser a request needs
    tool_parsers.py        finds tool calls in the text, with `scanner.py`
    call_formats.py        how each family of models writes a call
    call_arguments.py      turns each notation of arguments into JSON
    tool_support.py        finds which of those a chat template uses
"""
