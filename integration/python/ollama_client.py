"""Drive a node with the official `ollama` package, which validates each reply against its types.

Usage: ollama_client.py URL KEY MODEL
"""

import errand
import httpx
import ollama
from ollama import Message

OPTIONS = {"temperature": 0, "num_predict": 40}


def conversation(system: str, user: str) -> list[Message]:
    return [Message(role="system", content=system), Message(role="user", content=user)]


def chat(client: ollama.Client, model: str) -> None:
    messages = conversation(errand.BRIEF, errand.QUESTION)
    text = client.chat(model, messages, options=OPTIONS).message.content
    assert text and "Paris" in text, text
    chunks = client.chat(model, messages, options=OPTIONS, stream=True)
    assert "".join(chunk.message.content or "" for chunk in chunks) == text
    generated = client.generate(model, errand.QUESTION, system=errand.BRIEF, options=OPTIONS)
    assert generated.response == text, generated
    again = "Repeat the name of that city."
    recalled = client.generate(model.upper(), again, context=generated.context, options=OPTIONS)
    assert "Paris" in (recalled.response or ""), recalled


def use_a_tool(client: ollama.Client, model: str) -> None:
    function = {"name": errand.TOOL, "description": errand.ABOUT_TOOL}
    tools = [{"type": "function", "function": function | {"parameters": errand.PARAMETERS}}]
    messages = conversation(errand.agent("weather"), errand.TASK)
    first = client.chat(model, messages, tools=tools, options=OPTIONS)
    [call] = first.message.tool_calls or []
    assert (call.function.name, call.function.arguments) == (errand.TOOL, {"city": "Paris"}), call

    messages += [first.message, Message(role="tool", tool_name=errand.TOOL, content=errand.RESULT)]
    second = client.chat(model, messages, tools=tools, options=OPTIONS)
    assert first.prompt_eval_count and REPLIES
    cached = REPLIES[-1].json()["prompt_eval_cached_count"]
    errand.check_second_turn("ollama", second.message.content, first.prompt_eval_count, cached)


def parse(client: ollama.Client, model: str) -> None:
    messages = conversation(errand.BRIEF, errand.FORM)
    reply = client.chat(model, messages, format=errand.Capital.model_json_schema(), options=OPTIONS)
    errand.check_capital(errand.Capital.model_validate_json(reply.message.content or ""))


def describe(client: ollama.Client, model: str) -> None:
    assert [listed.model for listed in client.list().models] == [f"{model}:latest"]
    [running] = client.ps().models
    assert (running.model, running.size_vram) == (f"{model}:latest", 0), running
    assert "tools" in (client.show(model).capabilities or [])
    assert len(client.embed(model, ["a pear", ""]).embeddings) == 2


def pull(client: ollama.Client) -> None:
    name = "hf.co/HuggingFaceTB/SmolLM2-135M-Instruct"
    *progress, last = client.pull(name, stream=True)
    assert last.status == "success" and any(line.total for line in progress), progress
    assert client.generate(name, errand.QUESTION, options=OPTIONS).response


# The package's types drop fields that they do not know.
REPLIES: list[httpx.Response] = []


def main(url: str, key: str, model: str) -> None:
    hooks = {"response": [REPLIES.append]}
    client = ollama.Client(url, headers={"Authorization": f"Bearer {key}"}, event_hooks=hooks)
    for check in [chat, use_a_tool, parse, describe]:
        check(client, model)
    pull(client)
    try:
        client.show("no-such-model")
    except ollama.ResponseError as error:
        assert error.status_code == 404 and model in error.error, error
    else:
        raise AssertionError("the request was served")


if __name__ == "__main__":
    main(errand.URL, errand.KEY, errand.MODEL)
