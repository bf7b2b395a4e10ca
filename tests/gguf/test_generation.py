"""A GGUF language model through the real command. Its weights are random, and computed in 32 bits."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import psutil
import pytest

from tests.support.gguf_files import TINY_SPECIAL, write_tiny
from tests.support.language import metrics, openai_client, write_llm_graph
from tests.support.server import eventually, serve

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions

CONTEXT = 30_000
END = TINY_SPECIAL.index("<|im_end|>")
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Lima"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]


def token_of(character):
    return len(TINY_SPECIAL) + ord(character)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    (models := folder / "models").mkdir()
    write_tiny(models / "chat.gguf", CONTEXT, metadata={"tokenizer.ggml.pre": "tekken"})
    (folder / "chat_template.jinja").write_text("<|im_start|>")
    stated = write_tiny(folder / "stated.gguf", CONTEXT, metadata={"general.sampling.top_k": 1})
    write_llm_graph(models / "graph", stated, "max_num_seqs: 1")
    with serve(models, "--threads", 1) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai_client(server)


def complete(client, prompt="Once", model="chat", max_tokens=12, temperature=0, extra_body=None, **more):
    return client.completions.create(
        model=model,
        prompt=prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        extra_body=extra_body,
        **more,
    )


def text(client, *given, **more):
    return complete(client, *given, **more).choices[0].text


def chat(client, messages=HELLO, max_tokens=12, **more):
    return client.chat.completions.create(
        model="chat", messages=messages, max_tokens=max_tokens, **{"temperature": 0} | more
    )


def test_chat_completions_responses_and_streams_give_one_answer(client):
    answer = chat(client)
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(client, stream=True) if chunk.choices]
    response = client.responses.create(model="chat", input="Hello", max_output_tokens=12, temperature=0)

    assert len(answer.choices[0].message.content) == answer.usage.completion_tokens == 12
    assert (
        answer.choices[0].message.content == text(client, prompt) == "".join(pieces) == response.output_text
    )
    assert (answer.choices[0].finish_reason, answer.usage.prompt_tokens) == ("length", 24)


def test_text_is_tokenized(server):
    reply = server.http.post("/v1/tokenize", json={"model": "chat", "text": "a<|im_end|>"})
    assert reply.json()["tokens"] == [token_of("a"), END]


def test_a_flood_of_special_tokens_is_refused(server):
    reply = server.http.post("/v1/tokenize", json={"model": "chat", "text": "<|im_end|>" * 100_000})
    assert (reply.status_code, "over 65536 special tokens" in reply.text) == (400, True)


def test_only_the_server_listens(server, client):
    chat(client)
    runners = psutil.Process(server.process.pid).children(recursive=True)
    engines = [each for each in runners if any("xllamacpp" in part.path for part in each.memory_maps())]

    assert len(engines) == 2
    addressed = {each.pid for each in psutil.net_connections("all") if each.laddr}
    assert addressed & {server.process.pid, *(each.pid for each in runners)} == {server.process.pid}
    assert not [
        part for each in engines for part in each.memory_maps() if re.search("torch|genai", part.path)
    ]


def test_answers_are_the_same_alone_and_together(client):
    prompts = [f"{number} " + "word " * (12 * number) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda prompt: text(client, prompt, max_tokens=20), prompts))

    assert together == [text(client, prompt, "graph", max_tokens=20) for prompt in prompts]
    assert len(set(together)) == 8


def test_a_second_turn_reads_only_what_is_new(client):
    first = chat(client, messages := [{"role": "user", "content": "Remember this. " * 20}])
    messages += [{"role": "assistant", "content": first.choices[0].message.content}, *HELLO]
    second = chat(client, messages)
    prompt = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)

    assert first.usage.prompt_tokens_details.cached_tokens <= len(["<|im_start|>", *"user\n"])
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert second.choices[0].message.content == text(client, prompt + "<|im_start|>assistant\n", "graph")


def test_a_short_prompt_is_reused_too(client):
    first, second = (complete(client, "~1 2 3") for _ in range(2))
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, second)] == [0, 5]
    assert first.choices == second.choices


def test_each_choice_has_the_next_seed(client):
    three = [choice.text for choice in complete(client, temperature=1, seed=5, n=3).choices]
    assert three == [text(client, temperature=1, seed=seed) for seed in (5, 6, 7)]
    assert len(set(three)) == 3


def test_sampling_has_our_defaults_and_not_those_of_llama_cpp(client):
    """Its own min_p of 0.05 and top_p of 0.95 would leave out the unlikely tokens."""
    reply = complete(client, ["Once"] * 10, max_tokens=40, temperature=None, seed=0, n=2, logprobs=1)
    gaps = [
        max(likeliest.values()) - own
        for choice in reply.choices
        for own, likeliest in zip(choice.logprobs.token_logprobs, choice.logprobs.top_logprobs, strict=True)
    ]
    assert max(gaps) > 3


def test_the_files_own_sampling_settings_are_the_defaults(client):
    assert text(client, model="graph", temperature=None) == text(client)
    assert text(client, model="graph", temperature=2, seed=1, extra_body={"top_k": -1}) != text(client)


def test_a_template_beside_the_file_overrides_its_own(client):
    assert (
        client.chat.completions.create(model="graph", messages=HELLO, max_tokens=1).usage.prompt_tokens == 1
    )


def test_echo_scores_the_prompt_as_generation_scored_it(client):
    written = complete(client, max_tokens=150, logprobs=2).choices[0]
    echoed = complete(client, "Once" + written.text, max_tokens=0, logprobs=2, echo=True).choices[0]

    assert echoed.text == "Once" + written.text
    assert echoed.logprobs.token_logprobs[0] is None
    assert echoed.logprobs.token_logprobs[4:] == pytest.approx(written.logprobs.token_logprobs, abs=1e-3)
    assert text(client, echo=True) == "Once" + written.text[:12]


def test_logit_bias_forces_and_bans_tokens(client):
    usual = text(client)
    assert text(client, logit_bias={token_of("z"): 100}) == "z" * 12
    assert usual[0] not in text(client, logit_bias={token_of(usual[0]): -100})


def test_an_answer_ends_where_the_request_says(client):
    usual, ends = text(client), {"logit_bias": {END: 100}}
    stopped = complete(client, **ends)

    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == ("", "stop")
    assert text(client, **ends, extra_body={"min_tokens": 3}) == usual[:3]
    assert complete(client, **ends, extra_body={"ignore_eos": True}).usage.completion_tokens == 12
    assert text(client, stop=usual[5:7]) == usual.partition(usual[5:7])[0]


@pytest.mark.parametrize(
    "schema",
    [
        WEATHER,
        {
            "$defs": {"w": WEATHER},
            "type": "array",
            "items": {"$ref": "#/$defs/w"},
            "minItems": 2,
            "maxItems": 2,
        },
        {"oneOf": [{"type": "string", "pattern": "^[a-c]{3}$"}, {"type": "null"}]},
    ],
)
def test_an_answer_fits_its_schema(client, schema):
    wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, "strict": True}}
    for choice in chat(client, max_tokens=99, response_format=wanted, temperature=2, seed=0, n=4).choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
        assert choice.finish_reason == "stop"


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


DIGIT = {"type": "regex", "pattern": "[0-9]"}
TAGS = {"tags": [tag("<a>", DIGIT, "</a>")], "at_least_one": True, "stop_after_first": True}


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"type": "regex", "pattern": r"^\d{2}/\d\$$"}, r"\d\d/\d\$"),
        ({"type": "sequence", "elements": [{"type": "const_string", "value": 'é"\n'}, DIGIT]}, r'é"\n\d'),
        ({"type": "or", "elements": [DIGIT, {"type": "const_string", "value": "no"}]}, r"\d|no"),
        ({"type": "grammar", "grammar": 'root ::= "x" [0-9] ("y" | "z")'}, r"x\d[yz]"),
        ({"type": "tags_with_separator", "separator": ","} | TAGS, r"<a>\d</a>"),
        ({"type": "triggered_tags", "triggers": ["<a"]} | TAGS, r"<a>\d</a>"),
        (
            {"type": "qwen_xml_parameter", "json_schema": WEATHER},
            r"<parameter=city>\n(Oslo|Lima)\n</parameter>\n<parameter=days>\n\d\n</parameter>\n",
        ),
    ],
)
def test_an_answer_fits_a_structural_tag(client, wanted, pattern):
    answer = chat(client, max_tokens=99, response_format={"type": "structural_tag", "format": wanted})
    assert re.fullmatch(pattern, answer.choices[0].message.content)


def test_a_demanded_call_fits_its_tool(client):
    choice = chat(
        client, max_tokens=99, tools=TOOLS, tool_choice="required", parallel_tool_calls=False
    ).choices[0]
    [call] = choice.message.tool_calls

    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)


def test_text_is_free_until_a_call_begins_with_its_special_token(client):
    options = {"max_tokens": 99, "tools": TOOLS, "parallel_tool_calls": False}
    free = chat(client, **options).choices[0].message
    [call] = (
        chat(client, **options, logit_bias={TINY_SPECIAL.index("<tool_call>"): 100})
        .choices[0]
        .message.tool_calls
    )

    assert (len(free.content), free.tool_calls) == (99, None)
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "a " * (CONTEXT // 2)}, "maximum context length is 30000"),
        ({"max_tokens": CONTEXT}, "maximum context length is 30000"),
        ({"prompt": "a b" * 2**20}, "far over the model's context"),
        *(({"prompt": run * 25_000}, "over 8192 letters") for run in ("Z", "é", "7", " ", "!")),
        ({"prompt": ""}, "empty"),
        ({"prompt": [261]}, "outside the vocabulary"),
        ({"logit_bias": {"261": 1}}, "logit_bias has a token outside the vocabulary"),
        ({"best_of": 2}, "OpenVINO's engine"),
        ({"response_format": {"type": "regex", "pattern": "("}}, "cannot be turned into a grammar"),
        ({"response_format": {"type": "tag", "begin": 1}}, "malformed"),
        ({"response_format": {"type": "unheard of"}}, "OpenVINO's engine"),
        ({"response_format": DIGIT, "min_tokens": 5}, "allow no token"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_request_that_cannot_be_met_gets_a_400(server, fields, message):
    reply = server.http.post("/v1/completions", json={"model": "chat", "prompt": "a"} | fields)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def test_a_picture_needs_a_projector(client):
    gif = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
    with pytest.raises(openai.BadRequestError, match="projector"):
        chat(client, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": gif}}]}])


def test_a_closed_stream_frees_its_slot(server, client):
    def later(running):
        """The figures come once a second, so those at hand may be from before the stream."""
        now = metrics(server, "graph")
        return now["generation_running"] == running and now.get("generated_tokens_total", 0) > before and now

    before = metrics(server, "graph").get("generated_tokens_total", 0)
    with complete(client, model="graph", max_tokens=CONTEXT - 9, stream=True) as stream:
        next(stream)
        eventually(lambda: later(running=1))

    assert text(client, model="graph") == text(client)
    idle = eventually(lambda: later(running=0))
    assert idle["generated_tokens_total"] < before + CONTEXT - 9
    assert idle["kv_cache_use_ratio"] == 0 < idle["kv_cache_bytes"]
