"""Short chat templates in the styles of tool calling, and a tool to show them."""


def showing_tools(call):
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
        "{% for message in messages %}<|start|>{{ message.role }}\n\n{{ message.content }}"
        "{% for each in message.tool_calls %}{% set f = each.function %}"
        + call
        + "{% endfor %}{{ eos_token }}\n{% endfor %}<|start|>assistant\n"
    )


HERMES = showing_tools(
    '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }} }\n</tool_call>'
)
LLAMA = showing_tools('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }} }')
XML = showing_tools("<tool_call><function={{ f.name }}>{{ f.arguments }}</function></tool_call>")

WEATHER = {
    "name": "weather",
    "description": "Tells the weather.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/City"}},
        "required": ["city"],
        "additionalProperties": False,
        "$defs": {"City": {"enum": ["Oslo", "京都"]}},
    },
}
