"""Drive a node with the official `anthropic` package, validating each reply against its types.

Usage: anthropic_client.py URL KEY MODEL
"""

import anthropic
import errand
from anthropic.types import MessageParam, ToolParam

QUESTION: list[MessageParam] = [{"role": "user", "content": errand.QUESTION}]
GREEDY = {"temperature": 0}


def chat(client: anthropic.Anthropic, model: str) -> None:
    whole = client.messages.create(
        model=model, system=errand.BRIEF, messages=QUESTION, max_tokens=40, extra_body=GREEDY
    )
    [block] = whole.content
    assert block.type == "text" and "Paris" in block.text, whole
    with client.messages.stream(
        model=model, system=errand.BRIEF, messages=QUESTION, max_tokens=40, extra_body=GREEDY
    ) as stream:
        assert "".join(stream.text_stream) == block.text
    counted = client.messages.count_tokens(model=model, system=errand.BRIEF, messages=QUESTION)
    cached = whole.usage.cache_read_input_tokens or 0
    assert counted.input_tokens == whole.usage.input_tokens + cached, counted


def use_a_tool(client: anthropic.Anthropic, model: str) -> None:
    tool: ToolParam = {
        "name": errand.TOOL,
        "description": errand.ABOUT_TOOL,
        "input_schema": errand.PARAMETERS,
    }
    messages: list[MessageParam] = [{"role": "user", "content": errand.TASK}]
    with client.messages.stream(
        model=model,
        system=f"x-anthropic-billing-header: cch=1;\n{errand.agent('messages')}",
        messages=messages,
        tools=[tool],
        tool_choice={"type": "tool", "name": errand.TOOL},
        max_tokens=100,
        extra_body=GREEDY,
    ) as stream:
        first = stream.get_final_message()
    [call] = first.content
    assert call.type == "tool_use" and call.input == {"city": "Paris"}, first
    assert first.stop_reason == "tool_use", first

    messages.append({"role": "assistant", "content": first.content})
    messages.append(
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": call.id, "content": errand.RESULT}],
        }
    )
    second = client.messages.create(
        model=model,
        system=f"x-anthropic-billing-header: cch=2;\n{errand.agent('messages')}",
        messages=messages,
        tools=[tool],
        max_tokens=40,
        extra_body=GREEDY,
    )
    answer = "".join(block.text for block in second.content if block.type == "text")
    first_tokens = first.usage.input_tokens + (first.usage.cache_read_input_tokens or 0)
    cached = second.usage.cache_read_input_tokens or 0
    errand.check_second_turn("messages", answer, first_tokens, cached)


def parse(client: anthropic.Anthropic, model: str) -> None:
    reply = client.messages.parse(
        model=model,
        system=errand.BRIEF,
        messages=[{"role": "user", "content": errand.FORM}],
        output_format=errand.Capital,
        max_tokens=100,
        extra_body=GREEDY,
    )
    errand.check_capital(reply.parsed_output)


def main(url: str, key: str, model: str) -> None:
    client = anthropic.Anthropic(base_url=url, api_key=key, _strict_response_validation=True)
    assert [listed.id for listed in client.models.list()] == [model]
    for check in [chat, use_a_tool, parse]:
        check(client, model)
    try:
        client.messages.create(model=model, messages=[], max_tokens=1)
    except anthropic.BadRequestError as error:
        assert "`messages`" in error.message, error
    else:
        raise AssertionError("the request was served")


if __name__ == "__main__":
    main(errand.URL, errand.KEY, errand.MODEL)
