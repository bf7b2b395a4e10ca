"""The official client against a real model."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.hub_models import FIRST_PULL_S
from tests.support.language import openai_client

# The warning is the client's word on completions.
pytestmark = [
    pytest.mark.system,
    pytest.mark.filterwarnings("ignore:deprecated"),
    pytest.mark.timeout(FIRST_PULL_S),
]

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Zürich"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "time"}}]


def direct(engine, prompt, max_tokens, **options):
    config = engine.get_config()
    config.update_generation_config(max_new_tokens=max_tokens, apply_chat_template=False, **options)
    return engine.generate([prompt], [config])[0].m_generation_ids


def chat(api, messages=QUESTION, model="chat", **options):
    return api.chat.completions.create(
        model=model, messages=messages, **{"temperature": 0, "max_tokens": 12} | options
    )


def checked(events):
    """The client builds what it is sent without looking, so check each against the published schema."""
    return [EVENT.validate_python(event.to_dict(), strict=True) for event in events]


def complete(api, prompt, model="chat", **options):
    return api.completions.create(model=model, prompt=prompt, **{"temperature": 0, "max_tokens": 8} | options)


def test_greedy_chat_is_what_the_engine_gives_when_called_directly(api, engine):
    tokenizer = engine.get_tokenizer()
    prompt = tokenizer.apply_chat_template(QUESTION, True)
    reply = ChatCompletion.model_validate(chat(api, max_tokens=30).to_dict())
    assert [reply.choices[0].message.content] == direct(engine, prompt, 30)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.prompt_tokens == tokenizer.encode(prompt, False).input_ids.size


def test_requests_that_share_steps_get_their_solo_answers(api, engine):
    prompts = ["Once upon a time", "def add(a, b):", "你好，世界。今天", "1, 2, 3, " * 60]  # noqa: RUF001
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda prompt: complete(api, prompt).choices[0].text, prompts))
    assert texts == [direct(engine, prompt, 8)[0] for prompt in prompts]
    assert [choice.text for choice in complete(api, prompts).choices] == texts


def test_a_neighbour_that_splits_a_prompt_leaves_its_scores_alone(api):
    prompt = "The keeper had never seen such a storm. He climbed the stairs, and from the top he saw that"
    neighbour = "blue, " * 122  # and a step has 256 tokens
    beside, alone = (
        complete(api, prompts, logprobs=0).choices[-1].logprobs.token_logprobs
        for prompts in ([neighbour, prompt], [prompt])
    )
    assert beside == pytest.approx(alone, abs=2e-4)


def test_a_chat_stream_joins_to_the_whole_answer(api):
    whole = chat(api, logprobs=True)
    *chunks, last = chat(api, logprobs=True, stream=True, stream_options={"include_usage": True})
    choices = [
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True).choices[0] for chunk in chunks
    ]
    assert choices[0].delta.role == "assistant"
    assert len(choices) > 4
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["stop"]
    tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == whole.choices[0].message.content
    expected = [token.logprob for token in whole.choices[0].logprobs.content]
    assert [token.logprob for token in tokens] == pytest.approx(expected, abs=1e-3)
    assert all(logprob < 0 for logprob in expected)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_a_stream_never_splits_a_character(api):
    pieces = [chunk.choices[0].text for chunk in complete(api, "🦜🦜🦜🦜🦜🦜", max_tokens=9, stream=True)]
    assert "".join(pieces) == "🦜🦜🦜"


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_and_stays_out_of_it(api, stream):
    reply = complete(api, "1, 2, 3, 4,", max_tokens=30, stop=[", 7", "6, 9"], stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (" 5, 6", "stop")


def test_a_seed_repeats_its_choices_whatever_else_runs(api):
    def sample(seed):
        return [choice.text for choice in complete(api, "Once", temperature=1, seed=seed, n=3).choices]

    alone = sample(7)
    with ThreadPoolExecutor(3) as pool:
        again, *others = pool.map(sample, [7, 100, None])
    assert again == alone
    assert len(set(alone)) == 3
    assert alone not in others


@pytest.mark.parametrize(
    "options", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-30}, {"min_p": 0.9999}, {"temperature": 1e-300}]
)
def test_sampling_from_only_the_likeliest_token_is_greedy(api, options):
    sampled = complete(api, "The sea", max_tokens=4, extra_body={"temperature": 1.5} | options)
    assert sampled.choices[0].text == complete(api, "The sea", max_tokens=4).choices[0].text


@pytest.mark.parametrize("option", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_a_penalty_lowers_repetition_whatever_else_runs(api, option):
    prompts, options = ["Once upon a time", "The sea is"], {"max_tokens": 30, "logprobs": 0}
    plain, penalised = (
        complete(api, prompts, extra_body=more, **options).choices for more in ({}, {option: 2})
    )
    before, after = (
        sum(len(set(each.logprobs.tokens)) for each in choices) for choices in (plain, penalised)
    )
    assert after > before
    assert complete(api, prompts[1], extra_body={option: 2}, **options).choices[0].text == penalised[1].text


def test_a_chat_shows_the_likeliest_tokens(api):
    plain = chat(api, logprobs=True).choices[0]
    shown = ChatCompletion.model_validate(
        chat(api, logprobs=True, top_logprobs=2).to_dict(), strict=True
    ).choices[0]
    assert (shown.message, shown.finish_reason) == (plain.message, "stop")
    for ours, engines in zip(shown.logprobs.content, plain.logprobs.content, strict=True):
        best, second = ours.top_logprobs
        assert (best.token, best.logprob) == (engines.token, pytest.approx(engines.logprob, abs=1e-3))
        assert second.logprob < best.logprob


def test_a_token_may_end_the_text(api, server):
    [seven] = server.http.post("/v1/tokenize", json={"model": "chat", "text": "7"}).json()["tokens"]
    [choice] = complete(api, "1, 2, 3, 4,", max_tokens=30, extra_body={"stop_token_ids": [seven]}).choices
    assert (choice.text, choice.finish_reason) == (" 5, 6, 7", "stop")
    special = chat(api, max_tokens=30, stop="<|im_end|>", extra_body={"ignore_eos": True}).choices[0]
    assert (special.message.content, special.finish_reason) == (chat(api).choices[0].message.content, "stop")


def test_best_of_gives_the_engines_best_beams(api, engine):
    reply = complete(api, "The capital", best_of=3, n=2, max_tokens=4)
    assert [c.text for c in reply.choices] == direct(
        engine, "The capital", 4, num_beams=3, num_return_sequences=2
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 8)


def test_echo_scores_a_prompt_as_generation_scored_it(api):
    start = "one two three" + " one two three" * 90  # more than one step's worth
    made = complete(api, start, "strict", logprobs=1, max_tokens=3).choices[0]
    echoed = complete(api, start + made.text, "strict", logprobs=1, max_tokens=0, echo=True)
    scores = echoed.choices[0].logprobs
    assert echoed.choices[0].text == "".join(scores.tokens) == start + made.text
    assert scores.token_logprobs[0] is None
    assert scores.token_logprobs[-3:] == pytest.approx(made.logprobs.token_logprobs, abs=1e-3)
    assert scores.text_offset[:3] == [0, 3, 7]
    assert echoed.usage.completion_tokens == 0


def test_tokens_serve_as_a_prompt(api, server):
    tokens = server.http.post("/v3/tokenize", json={"model": "chat", "text": "The sea is"}).json()["tokens"]
    assert len(tokens) == 3
    assert (
        complete(api, tokens, echo=True).choices[0].text
        == "The sea is" + complete(api, "The sea is").choices[0].text
    )
    assert complete(api, "The sea is", echo=True, max_tokens=0).choices[0].text == "The sea is"


def test_tokenize_cuts_and_pads(server):
    body = {"model": "chat", "text": ["a b c d", "a"], "max_length": 3, "pad_to_max_length": True}
    [long, short] = server.http.post("/v1/tokenize", json=body | {"padding_side": "left"}).json()["tokens"]
    assert (len(long), short) == (3, [2, 2, long[0]])


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    large: bool


def test_answers_follow_a_json_schema(api):
    options = {"model": "chat", "temperature": 0}
    by_chat = api.chat.completions.parse(messages=QUESTION, response_format=Capital, max_tokens=60, **options)
    by_response = api.responses.parse(input=QUESTION, text_format=Capital, max_output_tokens=60, **options)
    assert isinstance(by_response.output_parsed, Capital)
    assert by_chat.choices[0].message.parsed == by_response.output_parsed


@pytest.mark.parametrize("stream", [False, True])
def test_a_strict_answer_fits_its_schema_or_is_an_error(api, stream):
    """The grammar knows nothing of uniqueItems, and allows only [1, 1]."""
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    assert json.loads(chat(api, max_tokens=40, **schema(twins)).choices[0].message.content) == [1, 1]
    with pytest.raises(openai.APIError, match=r"strict: true could not be kept.*non-unique"):
        list(chat(api, max_tokens=40, stream=stream, **schema(twins, strict=True)))


def test_a_demanded_tool_is_called_whole_and_streamed(api):
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    options |= {"model": "strict", "messages": QUESTION, "temperature": 0, "max_tokens": 60}
    whole = api.chat.completions.create(**options).choices[0]
    with api.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert json.loads(call.function.arguments) == {"city": "Paris"}
        assert not choice.message.content
    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    assert chat(
        api, [*QUESTION, whole.message, result], "strict", tools=TOOLS, max_tokens=2
    ).usage.total_tokens


def test_a_strict_tool_is_held_to_its_schema(api):
    """The question shows the model a call that the schema forbids."""
    call = '<tool_call>\n{"name": "weather", "arguments": {"town": 5}}\n</tool_call>'
    shown = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": call}] * 3

    def arguments(strict):
        tools = [{"type": "function", "function": WEATHER | {"strict": strict}}]
        message = chat(api, [*shown, shown[0]], "strict", tools=tools, max_tokens=50).choices[0].message
        return json.loads(message.tool_calls[0].function.arguments)

    assert (list(arguments(False)), list(arguments(True))) == (["town"], ["city"])


def test_a_prompt_that_opens_a_thought_is_answered_with_reasoning(api):
    message = chat(api, model="strict", reasoning_effort="low", max_tokens=3).choices[0].message
    events = api.responses.create(
        model="strict",
        input=QUESTION,
        reasoning={"effort": "low"},
        temperature=0,
        max_output_tokens=3,
        stream=True,
    )
    events = checked(events)
    assert events[-1].response.usage.output_tokens_details.reasoning_tokens == 3
    thought = "".join(
        event.delta for event in events if event.type == "response.reasoning_summary_text.delta"
    )
    assert thought
    assert (message.reasoning_content, message.content) == (thought, "")


def test_a_response_says_what_a_chat_says(api):
    expected = chat(api, [{"role": "system", "content": "Be brief."}, *QUESTION], max_tokens=5)
    options = {"model": "chat", "instructions": "Be brief.", "temperature": 0, "max_output_tokens": 5}
    whole = api.responses.create(input=QUESTION[0]["content"], **options)
    events = checked(api.responses.create(input=QUESTION, stream=True, **options))
    Response.model_validate(whole.to_dict(), strict=True)
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert (
        whole.output_text
        == "".join(deltas)
        == events[-1].response.output_text
        == expected.choices[0].message.content
    )
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert whole.usage.total_tokens == expected.usage.total_tokens
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type.removeprefix("response.") for event in events if "delta" not in event.type] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]


def test_a_response_calls_a_tool_and_takes_its_result(api):
    options = {"model": "strict", "temperature": 0, "tools": [{"type": "function", **WEATHER}]}
    demand = {"tool_choice": {"type": "function", "name": "weather"}, "stream": True}
    [call] = checked(api.responses.create(input=QUESTION, **demand, **options))[-1].response.output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    assert api.responses.create(
        input=[*QUESTION, call.to_dict(), result], max_output_tokens=2, **options
    ).usage


@pytest.mark.parametrize("prefix", ["v1", "v3", "v3/v1"])
def test_models_are_listed_under_every_prefix(server, prefix):
    with openai_client(server, prefix) as api:
        assert [model.id for model in api.models.list()] == ["chat", "gguf", "strict"]
        assert api.models.retrieve("chat").object == "model"
        assert chat(api, max_tokens=1).choices[0].message.content == "The"
        with pytest.raises(openai.NotFoundError):
            api.models.retrieve("absent")


DEEP = json.loads('{"a": [' * 300 + "]}" * 300)


def test_a_response_echoes_any_schema_that_it_takes(server):
    def respond(**fields):
        body = {"model": "chat", "input": "Hi", "max_output_tokens": 1, "tool_choice": "none"} | fields
        return server.http.post("/v1/responses", json=body)

    huge = {"maximum": 2**64}
    assert respond(tools=[{"name": "f", "parameters": huge}]).json()["tools"][0]["parameters"] == huge
    assert "200 deep" in respond(text={"format": DEEP}).json()["error"]["message"]


def schema(value, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value} | more}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"temperature": 2.5}, "temperature: Expected `float` <= 2"),
        ({"top_k": 2**40}, "top_k"),
        ({"seed": 2**70}, "seed"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 8190}, "maximum context length is 8192"),
        ({"max_tokens": 101, "model": "strict"}, "allows 100"),
        ({"n": 21}, "n up to 20"),
        ({"n": 2**30}, "the limit is 1024"),
        ({"n": 3, "best_of": 2}, "at least n"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "word " * 10**6}]}, "far over the model's context"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "expected text"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid JSON"),
        ({"chat_template_kwargs": DEEP}, "200 deep"),
        ({"response_format": DEEP}, "200 deep"),
        ({"tools": [{"name": "f", "parameters": DEEP}]}, "200 deep"),
        (
            {"messages": [{"role": "x", "tool_calls": [{"function": {"name": "f", "arguments": DEEP}}]}]},
            "200 deep",
        ),
        ({"logit_bias": {"word": 100}}, "logit_bias"),
        ({"reasoning_effort": "high"}, "takes no reasoning_effort"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"stop_token_ids": [49152]}, "outside the vocabulary"),
        ({"repetition_penalty": 2} | schema({}), "repetition_penalty cannot be used with a response format"),
        ({"tools": TOOLS, "logit_bias": {"5": 1}}, "if the server describes the tools in the prompt"),
        (schema({"patternProperties": {"a": {}}}, strict=True), "cannot be used with patternProperties"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "x"}}, "not among the tools"),
        ({"tools": [{"type": "web_search"}]}, "only 'function'"),
        (
            {
                "tools": [{"name": "f", "parameters": {"properties": []}}],
                "tool_choice": "required",
                "model": "strict",
            },
            "tool 'f' is not a valid JSON schema",
        ),
        (schema({"type": "integr"}), "not a valid JSON schema"),
        (schema({"$schema": []}), "not a valid JSON schema"),
        (schema({"$ref": "#/nowhere"}), "cannot be turned into a grammar"),
        (schema({"$ref": "other.json"}), "put that under $defs"),
        (schema({"type": "string", "pattern": "(?=a)"}), "Lookahead"),
        ({"response_format": {"type": "yaml"}}, "cannot be turned into a grammar"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(server, change, words, stream):
    body = json.dumps({"model": "chat", "messages": QUESTION, "stream": stream} | change)
    reply = server.http.post("/v1/chat/completions", content=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert words in reply.json()["error"]["message"]
    assert "restarting" not in server.output


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": [49152]}, "outside the vocabulary"),
        ({"prompt": [[-1]]}, "outside the vocabulary"),
        ({"prompt": [1, "a"]}, "only one of those"),
        ({"prompt": "a", "best_of": 2, "temperature": 0.5}, "temperature cannot be used with best_of"),
        ({"prompt": "a", "best_of": 2, "stream": True}, "cannot be streamed"),
    ],
)
def test_a_bad_prompt_is_refused(api, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        complete(api, **options)


def test_errors_carry_the_codes_that_clients_act_on(api, server):
    with pytest.raises(openai.BadRequestError) as long:
        complete(api, "word " * 9000)
    with pytest.raises(openai.NotFoundError) as absent:
        complete(api, "a", "absent")
    with pytest.raises(openai.BadRequestError) as stateful:
        api.responses.create(model="chat", input="a", previous_response_id="resp_1")
    assert (long.value.code, absent.value.code) == ("context_length_exceeded", "model_not_found")
    assert stateful.value.param == "previous_response_id"
    assert "/v1/chat/completions" in server.http.post("/v2/models/chat/infer", json={"inputs": []}).text
