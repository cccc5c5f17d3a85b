"""What every client asks of the model."""

import sys
from typing import Any

import pydantic

URL, KEY, MODEL = sys.argv[1:]

BRIEF = "You are a helpful assistant."
QUESTION = "What is the capital of France?"

TASK = "What is the weather in Paris?"
TOOL = "get_weather"
ABOUT_TOOL = "Get the current weather in a city."
PARAMETERS: dict[str, Any] = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
RESULT = '{"sky": "sunny", "celsius": 23}'

FORM = "Give the capital of France and its country, as JSON."


class Capital(pydantic.BaseModel):
    city: str
    country: str


def agent(name: str) -> str:
    """A system prompt that begins as no other does, so that it finds only its own cache."""
    return (
        f"Project: {name}. You are a helpful assistant with access to the following tools. When a "
        "tool is required to answer the user's query, respond with <|tool_call|> followed by a "
        "JSON list of tools used."
    )


def check_capital(capital: Capital | None) -> None:
    assert capital == Capital(city="Paris", country="France"), capital


def check_second_turn(dialect: str, answer: str | None, first_tokens: int, cached: int) -> None:
    """The answer uses the tool's result, and the first turn's prompt was not computed again."""
    assert answer and "23" in answer, answer
    print(f"{dialect}: {cached} tokens from the cache, after a first turn of {first_tokens}")
    assert cached >= 0.95 * first_tokens
