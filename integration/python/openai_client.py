"""Drive a node with the official `openai` package, validating each reply against its types.

Usage: openai_client.py URL KEY MODEL
"""

import json
from typing import cast

import errand
import openai
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolParam
from openai.types.responses import FunctionToolParam, ResponseInputItemParam

QUESTION: list[ChatCompletionMessageParam] = [
    {"role": "system", "content": errand.BRIEF},
    {"role": "user", "content": errand.QUESTION},
]


def chat(client: openai.OpenAI, model: str) -> None:
    whole = client.chat.completions.create(
        model=model, messages=QUESTION, temperature=0, max_tokens=40, logprobs=True, top_logprobs=2
    )
    choice = whole.choices[0]
    assert choice.message.content and "Paris" in choice.message.content, whole
    assert choice.logprobs and choice.logprobs.content, whole
    assert all(len(token.top_logprobs) == 2 for token in choice.logprobs.content), whole

    stream = client.chat.completions.create(
        model=model,
        messages=QUESTION,
        temperature=0,
        max_tokens=40,
        stream=True,
        stream_options={"include_usage": True},
    )
    *chunks, last = stream
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == choice.message.content, text
    assert chunks[-1].choices[0].finish_reason == choice.finish_reason, chunks[-1]
    assert last.usage and whole.usage and last.usage.total_tokens == whole.usage.total_tokens, last


def chat_with_a_tool(client: openai.OpenAI, model: str) -> None:
    tool: ChatCompletionToolParam = {
        "type": "function",
        "function": {
            "name": errand.TOOL,
            "description": errand.ABOUT_TOOL,
            "parameters": errand.PARAMETERS,
            "strict": True,
        },
    }
    messages: list[ChatCompletionMessageParam] = [
        {"role": "system", "content": errand.agent("chat")},
        {"role": "user", "content": errand.TASK},
    ]
    with client.chat.completions.stream(
        model=model,
        messages=messages,
        tools=[tool],
        temperature=0,
        stream_options={"include_usage": True},
    ) as stream:
        first = stream.get_final_completion()
    message = first.choices[0].message
    assert first.choices[0].finish_reason == "tool_calls" and message.tool_calls, first
    [call] = message.tool_calls
    assert (call.function.name, call.function.parsed_arguments) == (errand.TOOL, {"city": "Paris"})

    messages.append(cast(ChatCompletionMessageParam, message.to_dict()))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": errand.RESULT})
    second = client.chat.completions.create(
        model=model, messages=messages, tools=[tool], temperature=0, max_tokens=40
    )
    assert first.usage and second.usage and second.usage.prompt_tokens_details
    cached = second.usage.prompt_tokens_details.cached_tokens or 0
    answer = second.choices[0].message.content
    errand.check_second_turn("chat", answer, first.usage.prompt_tokens, cached)


def respond(client: openai.OpenAI, model: str) -> None:
    with client.responses.stream(
        model=model,
        instructions=errand.BRIEF,
        input=errand.QUESTION,
        temperature=0,
        max_output_tokens=200,
    ) as stream:
        text = "".join(it.delta for it in stream if it.type == "response.output_text.delta")
        assert "Paris" in text and text == stream.get_final_response().output_text, text


def respond_with_a_tool(client: openai.OpenAI, model: str) -> None:
    tool: FunctionToolParam = {
        "type": "function",
        "name": errand.TOOL,
        "description": errand.ABOUT_TOOL,
        "parameters": errand.PARAMETERS,
        "strict": True,
    }
    items: list[ResponseInputItemParam] = [
        {"role": "developer", "content": errand.agent("responses")},
        {"role": "user", "content": errand.TASK},
    ]
    with client.responses.stream(
        model=model, input=items, tools=[tool], tool_choice="required", temperature=0
    ) as stream:
        first = stream.get_final_response()
    [call] = first.output
    assert call.type == "function_call" and json.loads(call.arguments) == {"city": "Paris"}, call

    items.append(cast(ResponseInputItemParam, call.to_dict()))
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": errand.RESULT})
    second = client.responses.create(
        model=model, input=items, tools=[tool], temperature=0, max_output_tokens=40
    )
    assert first.usage and second.usage
    cached = second.usage.input_tokens_details.cached_tokens
    errand.check_second_turn("responses", second.output_text, first.usage.input_tokens, cached)


def parse(client: openai.OpenAI, model: str) -> None:
    messages: list[ChatCompletionMessageParam] = [
        QUESTION[0],
        {"role": "user", "content": errand.FORM},
    ]
    completion = client.chat.completions.parse(
        model=model, messages=messages, response_format=errand.Capital, temperature=0
    )
    errand.check_capital(completion.choices[0].message.parsed)
    response = client.responses.parse(
        model=model,
        instructions=errand.BRIEF,
        input=errand.FORM,
        text_format=errand.Capital,
        temperature=0,
    )
    errand.check_capital(response.output_parsed)


def embed(client: openai.OpenAI, model: str) -> None:
    texts = ["a pear", "a train"]
    floats = client.embeddings.create(model=model, input=texts, encoding_format="float")
    assert abs(sum(value**2 for value in floats.data[1].embedding) - 1) < 1e-5
    # The package asks for base64 and decodes it, but its own types do not allow it on the way.
    packed = openai.OpenAI(base_url=client.base_url, api_key=client.api_key).embeddings.create(
        model=model, input=texts
    )
    pairs = zip(packed.data[1].embedding, floats.data[1].embedding, strict=True)
    assert all(abs(one - other) < 1e-7 for one, other in pairs)


def complete(client: openai.OpenAI, model: str) -> None:
    reply = client.completions.create(
        model=model, prompt="1, 2, 3, 4,", temperature=0, max_tokens=30, stop=[" 7"]
    )
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" 5, 6,", "stop"), reply


def refusal(client: openai.OpenAI, model: str) -> openai.APIStatusError:
    try:
        client.chat.completions.create(model=model, messages=QUESTION)
    except openai.APIStatusError as error:
        return error
    raise AssertionError("the request was served")


def main(url: str, key: str, model: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, _strict_response_validation=True)
    assert [listed.id for listed in client.models.list()] == [model]
    for check in [chat, chat_with_a_tool, respond, respond_with_a_tool, parse, complete, embed]:
        check(client, model)
    assert isinstance(refusal(client, "no-such-model"), openai.NotFoundError)
    stranger = client.with_options(api_key="wrong")
    assert isinstance(refusal(stranger, model), openai.AuthenticationError)


if __name__ == "__main__":
    main(errand.URL, errand.KEY, errand.MODEL)
