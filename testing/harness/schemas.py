"""Random JSON schemas, and a judge of replies that shares no code with the grammar library."""

import json

from jsonschema import Draft202012Validator

LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 99},
    {"enum": [0.5, -1, 1e-3]},
    {"type": "string", "maxLength": 8},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"enum": ["red", "grün", "蓝", 'a "b"', "</tool_call>", "<|im_end|>", 3, None]},
    {"const": {"a": [1, 2]}},
    {"$ref": "#/$defs/chain"},
]
OPEN_LEAVES = [
    {"type": "string"},
    {"type": "number"},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
]
"""A model with random weights would seldom end these."""
NAMES = ["name", "age", "city", "is_open", "größe", "a b", "tags", "id"]
CHAIN = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/chain"}, "maxItems": 1}]}


def random_schema(rng, leaves=LEAVES):
    """The schema of an object."""

    def value(depth):
        kind = rng.choice(["leaf"] * 4 + ["object", "array", "tuple", "any of"] * (depth < 2))
        if kind == "array":
            return {"type": "array", "items": value(depth + 1), "minItems": rng.randint(0, 2), "maxItems": 3}
        if kind == "tuple":
            return {"type": "array", "prefixItems": [value(2), value(2)], "items": False, "minItems": 2}
        if kind == "any of":
            return {"anyOf": [value(depth + 1), value(depth + 1)]}
        return record(depth + 1) if kind == "object" else rng.choice(leaves)

    def record(depth):
        names = rng.sample(NAMES, rng.randint(1, 3))
        return {
            "type": "object",
            "properties": {name: value(depth) for name in names},
            "required": rng.sample(names, rng.randint(1, len(names))),
            "additionalProperties": False,
        }

    return record(0) | {"$defs": {"chain": CHAIN}}


def assert_valid(text, schema):
    Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(
        json.loads(text)
    )
