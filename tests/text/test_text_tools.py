"""Tools with a model whose chat template has no place for them, through OpenAI's client and LangChain."""

import json
from typing import Literal

import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.hub_models import FIRST_PULL_S

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]


def function(name, description, **kinds):
    parameters = {"type": "object", "properties": kinds, "required": [*kinds], "additionalProperties": False}
    return {"name": name, "description": description, "parameters": parameters}


WEATHER = function("get_weather", "Get the current weather in a city.", city={"type": "string"})
MULTIPLY = function("multiply", "Multiply two numbers.", a={"type": "integer"}, b={"type": "integer"})
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, MULTIPLY)]
PRODUCT, PARIS = "Multiply 6 by 7.", "What is the weather in Paris?"


@pytest.fixture(params=["chat", pytest.param("gguf", marks=pytest.mark.exhaustive)])
def model(request):
    return request.param


@pytest.fixture
def ask(api, model):
    def ask(question, *later, **options):
        messages = [{"role": "user", "content": question}, *later]
        options = {"temperature": 0, "max_tokens": 48} | options
        reply = api.chat.completions.create(model=model, messages=messages, **options)
        if options.get("stream"):
            return [
                ChatCompletionChunk.model_validate(each.to_dict(), strict=True).choices[0] for each in reply
            ]
        return ChatCompletion.model_validate(reply.to_dict(), strict=True).choices[0]

    return ask


def calls(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls or ()]


def test_under_auto_the_model_calls_a_tool_or_answers_plainly(ask):
    called, plain = ask(PRODUCT, tools=TOOLS), ask("What is the capital of France?", tools=TOOLS)
    assert (calls(called), called.finish_reason) == ([("multiply", {"a": 6, "b": 7})], "tool_calls")
    assert (calls(plain), plain.finish_reason) == ([], "stop")
    assert "Paris" in plain.message.content


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "get_weather"}}])
def test_a_demanded_call_is_made_and_its_result_is_read(ask, choice):
    called = ask(PARIS, tools=TOOLS, tool_choice=choice)
    assert (calls(called), called.finish_reason) == ([("get_weather", {"city": "Paris"})], "tool_calls")
    result = {"role": "tool", "tool_call_id": called.message.tool_calls[0].id, "content": "sunny, 23 degrees"}
    answer = ask(PARIS, called.message, result, tools=TOOLS, max_tokens=20).message
    assert ("23" in answer.content, answer.tool_calls) == (True, None)


def test_a_strict_tool_gets_only_what_its_schema_allows(ask):
    limited = function("multiply", "Multiply two numbers.", a={"enum": [2]}, b={"enum": [3]})
    tools = [TOOLS[0], {"type": "function", "function": limited | {"strict": True}}]
    assert calls(ask(PRODUCT, tools=tools)) == [("multiply", {"a": 2, "b": 3})]


@pytest.mark.parametrize("model", ["chat", "gguf"])
def test_a_tool_without_parameters_gets_no_arguments(ask):
    clock = {"type": "function", "function": {"name": "get_time"}}
    assert calls(ask(PARIS, tools=[clock], tool_choice=clock)) == [("get_time", {})]


def test_calls_come_several_at_once_only_if_that_is_asked_for(ask):
    """The model is shown how, since one so small would not think of it."""

    def turn(*cities):
        functions = [{"name": "get_weather", "arguments": json.dumps({"city": city})} for city in cities]
        made = [{"id": f"c{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
        results = [{"role": "tool", "tool_call_id": each["id"], "content": "rain"} for each in made]
        return [{"role": "assistant", "tool_calls": made}, *results]

    question = "Get the weather in {} and {}.".format
    chat = [question("Oslo", "Bern"), *turn("Oslo", "Bern")]
    chat += [{"role": "user", "content": question("Lima", "Rome")}, *turn("Lima", "Rome")]
    chat += [{"role": "user", "content": question("Paris", "London")}]
    many, one = (
        calls(ask(*chat, tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=allowed))
        for allowed in (True, None)
    )
    assert many == [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "London"})]
    assert one == many[:1]


def test_a_stream_carries_the_call_and_none_of_its_text(ask):
    chunks = ask(PRODUCT, tools=TOOLS, stream=True)
    opening, rest = (chunk.delta.tool_calls[0] for chunk in chunks if chunk.delta.tool_calls)
    assert (opening.function.name, json.loads(rest.function.arguments)) == ("multiply", {"a": 6, "b": 7})
    assert (any(chunk.delta.content for chunk in chunks), chunks[-1].finish_reason) == (False, "tool_calls")


def test_the_older_functions_have_their_own_spelling(ask):
    options = {"functions": [WEATHER, MULTIPLY], "function_call": {"name": "get_weather"}}
    whole, chunks = ask(PARIS, **options), ask(PARIS, stream=True, **options)
    call = whole.message.function_call
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    assert (whole.message.tool_calls, whole.message.content) == (None, None)
    assert whole.finish_reason == chunks[-1].finish_reason == "function_call"
    assert "".join(c.delta.function_call.arguments for c in chunks if c.delta.function_call) == call.arguments
    result = {"role": "function", "name": "get_weather", "content": "sunny, 23 degrees"}
    answer = ask(PARIS, whole.message, result, functions=options["functions"], max_tokens=20)
    assert "23" in answer.message.content


def test_a_response_calls_a_tool_and_is_continued_with_its_result(api, model):
    tools = [{"type": "function", **each} for each in (WEATHER, MULTIPLY)]
    options = {"model": model, "tools": tools, "temperature": 0, "max_output_tokens": 32}
    with api.responses.stream(input=PARIS, tool_choice="required", **options) as stream:
        first = stream.get_final_response()
    [call] = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny, 23 degrees"}
    assert "23" in api.responses.create(input=[result], previous_response_id=first.id, **options).output_text


class Capital(pydantic.BaseModel):
    """A country's capital."""

    city: Literal["Paris", "Rome"]


@pytest.fixture
def langchain(api, model, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")
    from langchain_openai import ChatOpenAI

    options = {"temperature": 0, "max_tokens": 48, "max_retries": 0, "http_client": api._client}
    return lambda **more: ChatOpenAI(
        model=model, base_url=str(api.base_url), api_key="unused", **options | more
    )


@pytest.mark.parametrize("responses", [False, True])
def test_langchain_binds_tools(langchain, responses):
    chat = langchain(use_responses_api=responses)
    [call] = chat.bind_tools([WEATHER, MULTIPLY]).invoke(PRODUCT).tool_calls
    assert (call["name"], call["args"]) == ("multiply", {"a": 6, "b": 7})
    called = chat.bind_tools([WEATHER, MULTIPLY], tool_choice="any").invoke(PARIS)
    result = {"role": "tool", "tool_call_id": called.tool_calls[0]["id"], "content": "sunny, 23 degrees"}
    assert "23" in chat.bind_tools([WEATHER, MULTIPLY]).invoke([PARIS, called, result]).text


@pytest.mark.parametrize("method", ["function_calling", "json_schema", "json_mode"])
def test_langchain_gets_structured_output(langchain, method):
    question = 'The capital of Italy is {"city": "Rome"}. Give the capital of France in the same JSON.'
    assert isinstance(langchain().with_structured_output(Capital, method=method).invoke(question), Capital)
