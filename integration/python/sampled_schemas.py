"""Sample 200 replies under nested schemas, and check each with the `jsonschema` package.

Usage: sampled_schemas.py URL MODEL
"""

import json
import sys
from collections import Counter
from typing import Any

import jsonschema
import openai

Schema = dict[str, Any]


def record(optional: Schema | None = None, **required: Schema) -> Schema:
    return {
        "type": "object",
        "properties": required | (optional or {}),
        "required": list(required),
        "additionalProperties": False,
    }


def some(items: Schema, least: int, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD = {"type": "string", "maxLength": 24}
TREE = {"$ref": "#/$defs/tree"}
SCHEMAS: dict[str, Schema] = {
    "a person with an address": record(
        name={"type": "string"},
        age={"type": "integer", "minimum": 18, "maximum": 99},
        address=record(city=WORD, zip={"type": "string", "pattern": "^[0-9]{5}$"}),
    ),
    "a shop's order": record(
        status={"enum": ["open", "paid", "sent"]},
        lines=some(record(item=WORD, price={"type": "number", "exclusiveMinimum": 0}), 1, 3),
        optional={"gift": {"type": "boolean"}},
    ),
    "a family tree": TREE | {"$defs": {"tree": record(name=WORD, children=some(TREE, 0, 2))}},
    "a calendar event": record(
        day={"type": "string", "format": "date"},
        place={"anyOf": [record(room=WORD), record(link=WORD), {"type": "null"}]},
        tags=some(WORD, 0, 3),
    ),
    "a board game's position": record(
        rows=some(some({"type": "integer", "multipleOf": 5}, 2, 2), 1, 3),
        turn={"oneOf": [record(side={"const": "black"}), record(side={"const": "white"})]},
    ),
}


def main(url: str, model: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    endings: Counter[str] = Counter()
    for subject, schema in SCHEMAS.items():
        reply = client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": f"Invent {subject}, as JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
            n=200 // len(SCHEMAS),
            temperature=1,
            top_p=1,
            extra_body={"top_k": 0, "min_p": 0},
            seed=1,
            max_tokens=96,
        )
        for choice in reply.choices:
            endings[choice.finish_reason] += 1
            if choice.finish_reason != "length":
                value = json.loads(choice.message.content or "")
                jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
    print(dict(endings))
    assert endings["stop"] + endings["length"] == 200 and endings["stop"] >= 100


if __name__ == "__main__":
    main(*sys.argv[1:])
