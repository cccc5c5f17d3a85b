"""Run agents of OpenAI's Agents SDK, which speaks the Responses API, against a node.

Usage: agent_framework.py URL KEY MODEL
"""

import asyncio

import agents
import errand
import openai


async def main(url: str, key: str, model: str) -> None:
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, _strict_response_validation=True)
    served = agents.OpenAIResponsesModel(model, client)
    settings = agents.ModelSettings(temperature=0, max_tokens=100)
    asked: list[str] = []

    @agents.function_tool(name_override=errand.TOOL, description_override=errand.ABOUT_TOOL)
    def weather(city: str) -> str:
        asked.append(city)
        return errand.RESULT

    forecaster = agents.Agent(
        "forecaster",
        instructions=errand.agent("forecast"),
        tools=[weather],
        model=served,
        model_settings=settings,
    )
    run = agents.Runner.run_streamed(forecaster, errand.TASK, max_turns=3)
    kinds = {it.data.type async for it in run.stream_events() if it.type == "raw_response_event"}
    assert "response.output_text.delta" in kinds, kinds
    assert asked == ["Paris"] and "23" in run.final_output, (asked, run.final_output)

    clerk = agents.Agent(
        "clerk",
        instructions=errand.BRIEF,
        output_type=errand.Capital,
        model=served,
        model_settings=settings,
    )
    errand.check_capital((await agents.Runner.run(clerk, errand.FORM)).final_output)


if __name__ == "__main__":
    asyncio.run(main(errand.URL, errand.KEY, errand.MODEL))
