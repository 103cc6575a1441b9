"""Text handling that the gateway, the engines and intake share.

tokenizer.py           compares tokenizer.json files, and extracts the part that decodes
chat_template.py       merges named templates, and finds the token that ends a turn
generation_config.py   reads and writes stop tokens and sampling defaults
sandbox.py             runs a tenant's template or tokenizer, in `sandbox_worker.py`
json_schema.py         turns a JSON schema into a grammar, tried in `json_schema_worker.py`,
                       after `json_schema_rewrites.py` has replaced keywords that llguidance lacks
grammars.py            does the same for a regex, a list of choices or a grammar in GBNF
call_grammar.py        the rules for free text whose tool calls keep to schemas
"""
