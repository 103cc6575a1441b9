import enum
import json
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.text.json_schema import check_schema, schema_to_grammar

pytestmark = pytest.mark.slow

# Compiling this overflows llguidance's stack, which ends the process.
CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}", "type": "object"} for n in range(2500)}
    | {"2500": {}},
}
LONG_SET = {"type": "array", "items": {"enum": [c * 20 for c in "abcde"]}, "uniqueItems": True}

Colour = enum.Enum("Colour", {name: name for name in ("red", "green", "blue", "pink", "grey")})


class Order(pydantic.BaseModel):
    colours: set[Colour] = pydantic.Field(set(), min_length=1, max_length=3)
    flags: frozenset[bool] = frozenset()
    file: Path | None = None
    secret: pydantic.SecretStr | None = None
    id: pydantic.UUID4 | None = None
    host: pydantic.IPvAnyAddress | None = None
    picture: pydantic.Base64Bytes | None = None
    sizes: dict[Literal["s", "m"], dict[Colour, int]] = pydantic.Field({}, alias="sizes à la/carte")


def test_pydantics_ordinary_types_are_enforced():
    grammar = schema_to_grammar(json.dumps(Order.model_json_schema()))

    def allows(name, value):
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
        text = json.dumps({name: value}, ensure_ascii=False)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    uuid = "9f1c2d3e-0a1b-4c2d-8e3f-001122334455"
    for name, good, *bad in [
        ("colours", ["grey", "red"], ["red", "red"], [], ["tan"], ["red", "green", "blue", "pink"]),
        ("flags", [False, True], [True, True]),
        ("file", "a/b c.txt", 3),
        ("secret", "x", 3),
        ("id", uuid, uuid.replace("-4c", "-1c")),
        ("host", "::1", "localhost"),
        ("picture", "YWJjZA==", "YWJjZ"),
        ("sizes à la/carte", {"m": {"red": 1}}, {"l": {}}, {"s": {"tan": 1}}, {"s": {"red": "1"}}),
    ]:
        Order.model_validate({name: good})
        assert allows(name, good), name
        assert not any(allows(name, each) for each in bad), name


def test_notes_references_and_properties_named_like_keywords_are_taken():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$id": "urn:example:tree",
        "title": "Tree",
        "x-order": 1,
        "properties": {"not": {"$ref": "#/$defs/a~1b%20c"}, "title": {"const": {"if": 1}}},
        "$defs": {"a/b c": {"items": {"$ref": "#"}, "default": {"not": 2**64}}},
    }
    check_schema(json.dumps(schema))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{", "not JSON"),
        ("[]", "must be an object"),
        pytest.param("[" * 50_000, "levels deep", id="brackets"),
        pytest.param('{"items":' * 64 + "{}" + "}" * 64, "levels deep", id="items"),
        ({"description": "x" * 2**17}, "Shorten"),
        ({"properties": {"a": {"uniqueItems": True}}}, "'uniqueItems' at '#/properties/a'"),
        ({"type": "array", "items": {"enum": [*range(6)]}, "uniqueItems": True}, "'uniqueItems'"),
        ({"anyOf": [LONG_SET] * 9}, "'uniqueItems' at '#/anyOf/"),
        ({"propertyNames": {"enum": ["a", "bb"], "maxLength": 1}}, "'propertyNames'"),
        ({"anyOf": [{"maxlength": 3}]}, "'maxlength' at '#/anyOf/0'"),
        ({"prefixItems": [{}], "additionalItems": False}, "additionalItems"),
        ({"$ref": "other.json"}, "nothing is fetched"),
        ({"$ref": "#/const", "const": {"maxlength": 3}}, "not a part"),
        ({"const": 2**53 + 1}, "exactly"),
        ({"pattern": "a?" * 501}, "pattern of over"),
        ({"patternProperties": {"a?" * 501: {}}}, "pattern of over"),
        ({"format": "colour", "x-guidance": {"lenient": True}}, "it: Unknown format: colour$"),
        ({"enum": []}, "Unsatisfiable"),
        ({"$ref": "#"}, "at '#' is defined as itself"),
        ({"allOf": [{"$ref": "#"}]}, "defined as itself"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "'#/properties/a' is defined as"),
        ({"type": "array", "maxItems": 10**9}, "time or memory"),
        (CHAIN, "time or memory"),
    ],
)
def test_a_refusal_names_its_cause(schema, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        check_schema(schema if isinstance(schema, str) else json.dumps(schema))


def test_a_gateway_can_check_schemas_without_torch():
    code = "import sys, lorafleet_deployments.text.json_schema; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
