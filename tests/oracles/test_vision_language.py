"""Pictures in chat on OpenVINO, against Transformers. The models are tiny, with random weights."""

import base64
import hashlib
import io
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from PIL import Image

from tensorgate.errors import ConfigError
from tensorgate.repository.pulling import PullOptions, pull
from tests.support.environments import CACHE, locked
from tests.support.hub_models import FIRST_PULL_S, converter_variables
from tests.support.language import openai_client, write_llm_graph
from tests.support.server import serve

pytestmark = [
    pytest.mark.system,
    pytest.mark.timeout(FIRST_PULL_S),
    pytest.mark.filterwarnings("ignore:deprecated"),
]

ORACLE = Path(__file__).with_name("vision_oracle.py")
FAMILIES = ("llava", "qwen2_vl", "gemma3")
CONTEXT = 400
PENALISED = {"extra_body": {"repetition_penalty": 3.0}}
"""As in the oracle."""
SIDES = {"first": (56, 56), "second": (56, 56), "tall": (100, 150), "dot": (1, 1), "thread": (1, 201)}


def png(name):
    colours = np.random.default_rng(list(SIDES).index(name)).integers(0, 255, (8, 8, 3), np.uint8)
    Image.fromarray(colours).resize(SIDES[name]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


CHATS = {
    "first": [("user", "first", "What?")],
    "second": [("user", "second", "What?")],
    "resized": [("user", "tall", "What?")],
    "tiny": [("user", "dot", "What?")],
    "several": [("user", "Is", "second", "like", "first", "?")],
    "earlier": [("user", "first", "What?"), ("assistant", "Noise."), ("user", "second", "And this?")],
    "text": [("system", "Be brief."), ("user", "Hello")],
}


def messages(turns, picture):
    def part(each):
        return picture(each) if each in SIDES else {"type": "text", "text": each}

    return [{"role": role, "content": list(map(part, parts))} for role, *parts in turns]


def image_url(name):
    url = f"data:image/png;base64,{base64.b64encode(png(name)).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.fixture(scope="module")
def made():
    """The oracle's folder, which is kept between runs."""
    chats = json.dumps(
        {k: messages(v, lambda name: {"type": "image", "file": name}) for k, v in CHATS.items()}
    )
    digest = hashlib.sha256(ORACLE.read_bytes() + repr([chats, SIDES, FAMILIES]).encode()).hexdigest()
    folder = CACHE / "models/vision" / digest[:12]
    with locked("vision"):
        if not (folder / "answers.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "chats.json").write_text(chats)
            for name in SIDES:
                (folder / name).write_bytes(png(name))
            variables = converter_variables() | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
            command = [variables["TENSORGATE_EXPORT_PYTHON"], ORACLE, folder, *FAMILIES]
            subprocess.run(command, check=True, env=os.environ | variables)
    return folder


@pytest.fixture(scope="module")
def expected(made):
    return json.loads((made / "answers.json").read_text())


@pytest.fixture(scope="module")
def server(made, tmp_path_factory):
    """LLaVA is pulled from its export. The graphs ask for prefix caching, and for steps that cut pictures."""
    root = tmp_path_factory.mktemp("served")
    assert pull(str(made / "llava"), PullOptions(), root / "llava").task == "text_generation"
    for family, kind in (("qwen2_vl", "VLM_CB"), ("gemma3", "VLM")):
        options = f"pipeline_type: {kind}, enable_prefix_caching: true, max_num_batched_tokens: 20"
        write_llm_graph(root / family, made / family, options)
    with serve(root) as running:
        yield running


@pytest.fixture
def ask(server):
    with openai_client(server) as client:

        def ask(model, turns, **options):
            options = {"temperature": 0, "max_tokens": 8} | options
            return client.chat.completions.create(model=model, messages=messages(turns, image_url), **options)

        yield ask


@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("model", FAMILIES)
def test_an_answer_is_what_transformers_writes(ask, expected, model, chat):
    reply, wanted = ask(model, CHATS[chat], logprobs=True), expected[model][chat]
    assert [reply.usage.prompt_tokens, reply.usage.completion_tokens] == wanted["usage"]
    scores = [token.logprob for token in reply.choices[0].logprobs.content]
    assert scores == pytest.approx(wanted["logprobs"], abs=0.05 if chat == "resized" else 0.005)
    assert reply.choices[0].message.content == wanted["text"]


@pytest.mark.parametrize("model", FAMILIES)
def test_streams_in_one_batch_each_see_their_own_pictures(ask, expected, model):
    def streamed(chat):
        *chunks, last = ask(model, CHATS[chat], stream=True, stream_options={"include_usage": True})
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.usage.prompt_tokens

    chats, answers = [*CHATS, *CHATS], expected[model]
    assert answers["first"]["text"] != answers["second"]["text"]
    with ThreadPoolExecutor(len(chats)) as pool:
        found = list(pool.map(streamed, chats))
    assert found == [(answers[chat]["text"], answers[chat]["usage"][0]) for chat in chats]


@pytest.mark.parametrize("model", [pytest.param("llava", marks=pytest.mark.exhaustive), "qwen2_vl"])
def test_a_repetition_penalty_counts_the_prompt_too(ask, expected, model):
    with ThreadPoolExecutor(len(CHATS)) as pool:
        replies = list(pool.map(lambda turns: ask(model, turns, **PENALISED), CHATS.values()))
    found = [(reply.choices[0].message.content, reply.usage.prompt_tokens) for reply in replies]
    assert found == [
        (expected[model][chat]["penalised"], expected[model][chat]["usage"][0]) for chat in CHATS
    ]
    # Only the prompt's tokens can change the first of an answer.
    assert any(each["penalised"][0] != each["text"][0] for each in expected[model].values())


def test_a_penalised_answer_obeys_the_other_fields(ask, expected):
    def penalised(turns=CHATS["first"], **options):
        return ask("qwen2_vl", turns, **PENALISED, **options)

    wanted = expected["qwen2_vl"]["first"]
    reply = penalised(n=2, stop=wanted["penalised"][:2])
    assert [choice.finish_reason for choice in reply.choices] == ["stop", "stop"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (wanted["usage"][0], 4)
    one, again, other = (penalised(temperature=1, seed=seed).choices[0].message for seed in (1, 1, 2))
    assert one == again != other
    form = {"type": "json_schema", "json_schema": {"name": "seen", "schema": {"enum": ["cat", "dog"]}}}
    [choice] = penalised(response_format=form, max_tokens=12).choices
    assert (choice.message.content, choice.finish_reason) in [('"cat"', "stop"), ('"dog"', "stop")]
    long = [("user", "first", "What?" + "." * (CONTEXT - wanted["usage"][0] - 3))]
    assert penalised(long, max_tokens=openai.omit).usage.total_tokens == CONTEXT
    with pytest.raises(openai.BadRequestError, match="pictures leaves no room"):
        penalised(long, max_tokens=4, stream=True)


def test_a_models_own_repetition_penalty_counts_the_prompt(made, expected, tmp_path):
    file = shutil.copytree(made / "qwen2_vl", tmp_path / "own") / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | PENALISED["extra_body"]))
    chat = {
        "model": "own",
        "messages": messages(CHATS["several"], image_url),
        "max_tokens": 8,
        "temperature": 0,
    }
    with serve(f"own={file.parent}") as server, openai_client(server) as client:
        for key, more in (("penalised", {}), ("text", {"repetition_penalty": 1})):
            reply = client.chat.completions.create(**chat, extra_body=more)
            assert reply.choices[0].message.content == expected["qwen2_vl"]["several"][key]


def test_a_grey_of_16_bits_is_seen_as_one_of_8(server):
    greys = np.random.default_rng(0).integers(0, 255, (56, 56), np.uint8)

    def scores(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        chat = messages(CHATS["first"], lambda _: {"type": "image_url", "image_url": {"url": url}})
        body = {"model": "llava", "messages": chat, "max_tokens": 2, "temperature": 0, "logprobs": True}
        [choice] = server.http.post("/v1/chat/completions", json=body).json()["choices"]
        return [token["logprob"] for token in choice["logprobs"]["content"]]

    assert scores(greys * np.uint16(257)) == pytest.approx(scores(greys), abs=1e-4)


def test_a_response_reads_a_picture_too(server, expected):
    picture = {"type": "input_image", "image_url": image_url("first")["image_url"]["url"], "detail": "auto"}
    turn = {"role": "user", "content": [picture, {"type": "input_text", "text": "What?"}]}
    with openai_client(server) as client:
        reply = client.responses.create(model="llava", input=[turn], temperature=0, max_output_tokens=8)
    wanted = expected["llava"]["first"]
    assert (reply.output_text, reply.usage.input_tokens) == (wanted["text"], wanted["usage"][0])


def test_pictures_are_counted_when_a_stop_string_ends_the_answer(ask, expected):
    wanted = expected["llava"]["several"]
    reply = ask("llava", CHATS["several"], n=2, stop=wanted["text"][:2])
    assert [choice.finish_reason for choice in reply.choices] == ["stop", "stop"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (wanted["usage"][0], 4)


def test_pictures_count_towards_the_context(ask, expected):
    turns = [("user", "first", "What?" + "." * 320)]
    left = CONTEXT - expected["llava"]["first"]["usage"][0] - 320
    for limit in (left, openai.omit):
        reply = ask("llava", turns, max_tokens=limit)
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CONTEXT, "length")
    with pytest.raises(openai.BadRequestError, match="pictures leaves no room") as refused:
        ask("llava", turns, max_tokens=left + 1, stream=True)
    assert refused.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("model", "tag"),
    [
        ("llava", "<image>"),
        ("llava", "<ov_genai_image_0>"),
        ("qwen2_vl", "<|vision_start|><|image_pad|><|vision_end|>"),
        ("qwen2_vl", "<ov_genai_video_0>"),
        ("gemma3", "<start_of_image><image_soft_token>"),
    ],
)
def test_a_text_like_a_pictures_tag_stays_text(ask, server, expected, model, tag):
    """A token is a byte, and each tag gains a word joiner of three."""
    spelled = len(tag) + 3 * tag.count("<")
    reply = ask(model, [("user", "first", f"What?{tag}")])
    assert reply.usage.prompt_tokens == expected[model]["first"]["usage"][0] + spelled
    reply = ask(model, [CHATS["text"][0], ("user", f"Hello{tag}")])
    assert reply.usage.prompt_tokens == expected[model]["text"]["usage"][0] + spelled
    reply = server.http.post("/v1/completions", json={"model": model, "prompt": tag, "max_tokens": 1})
    assert reply.json()["usage"]["prompt_tokens"] == 1 + spelled


def test_an_answer_about_a_picture_keeps_to_a_schema(ask):
    form = {"type": "json_schema", "json_schema": {"name": "seen", "schema": {"enum": ["cat", "dog"]}}}
    reply = ask("llava", CHATS["first"], response_format=form, max_tokens=12)
    assert json.loads(reply.choices[0].message.content) in ("cat", "dog")


@pytest.mark.parametrize(
    ("picture", "options", "words"),
    [
        ("thread", {}, "at most 200 times the other"),
        ("first", {"logit_bias": {"50": 5}}, "logit_bias cannot be used .* serve a GGUF"),
        ("first", {"logprobs": True, "top_logprobs": 2}, "top_logprobs cannot be used .* llama.cpp"),
        (
            "first",
            PENALISED | {"logprobs": True},
            "logprobs .* repetition_penalty, which is 3; set that to 1",
        ),
        ("first", PENALISED | {"presence_penalty": 1}, "presence_penalty cannot be used"),
    ],
)
def test_what_cannot_be_done_is_refused(ask, picture, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        ask("llava", [("user", picture, "What?")], **options)


def test_gemma_refuses_a_repetition_penalty(ask):
    with pytest.raises(openai.BadRequestError, match=r"repetition_penalty cannot be used with Gemma.* GGUF"):
        ask("gemma3", CHATS["first"], **PENALISED)


def test_a_family_that_genai_lacks_is_sent_to_gguf(tmp_path):
    config = {"architectures": ["Idefics3ForConditionalGeneration"], "model_type": "idefics3"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"vision_config": {"patch_size": 16}}))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ConfigError, match=r"'idefics3'; serve a GGUF file of the model with its projector"):
        pull(str(tmp_path), PullOptions(), tmp_path / "pulled")
