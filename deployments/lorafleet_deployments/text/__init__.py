"""Text handling that the gateway, the engines and intake share.

tokenizer.py           compares tokenizer.json files, and extracts the part that decodes
chat_template.py       merges named templates, and finds the token that ends a turn
generation_config.py   reads and writes stop tokens and sampling defaults
sandbox.py             runs a tenant's template or tokenizer, in `sandbox_worker.py`
call_grammar.py        the grammar of free text whose tool calls keep to schemas
json_schema.py         turns a JSON schema into a grammar, tried in `json_schema_worker.py`
json_schema_rewrites.py  gives keywords that llguidance lacks a form that it has
grammars.py            does the same for a regex, a list of choices or a grammar in GBNF
"""
