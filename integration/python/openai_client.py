"""Drive a node with the official `openai` package, validating each reply against its types.

Usage: openai_client.py URL KEY MODEL
"""

import sys

import openai
from openai.types.chat import ChatCompletionMessageParam

QUESTION: list[ChatCompletionMessageParam] = [
    {"role": "user", "content": "What is the capital of France?"}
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
    chat(client, model)
    complete(client, model)
    assert isinstance(refusal(client, "no-such-model"), openai.NotFoundError)
    stranger = client.with_options(api_key="wrong")
    assert isinstance(refusal(stranger, model), openai.AuthenticationError)


if __name__ == "__main__":
    main(*sys.argv[1:])
