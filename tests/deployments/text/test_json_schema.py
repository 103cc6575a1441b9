import json
import subprocess
import sys

import pytest

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.text.json_schema import check_schema

pytestmark = pytest.mark.slow

# Compiling this overflows llguidance's stack, which ends the process.
CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}", "type": "object"} for n in range(2500)}
    | {"2500": {}},
}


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
