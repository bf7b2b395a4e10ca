"""Real models as GGUF files, against Transformers and sentence-transformers with their checkpoints."""

import base64
import io
import json
import subprocess
from pathlib import Path

import numpy as np
import openai
import pytest
from PIL import Image, ImageDraw

from tests.support.environments import transformers_python
from tests.support.gguf_files import MINILM, SMOLVLM, checkpoint, converted
from tests.support.hub_models import FIRST_PULL_S, SMOLLM2, converter_variables
from tests.support.language import openai_client
from tests.support.server import serve
from tests.support.transformers_folders import ask_transformers

# The warning is the client's word on completions.
pytestmark = [
    pytest.mark.system,
    pytest.mark.timeout(FIRST_PULL_S),
    pytest.mark.filterwarnings("ignore:deprecated"),
]

TESTS = Path(__file__).parents[1]
ODD = [
    "",
    " ",
    "\n\n a  b\t",
    "Zoë's 12345 € 東京 🙂 e\u0301",
    "a<|endoftext|> b <|im_start|>c",
    "Z" * 8192,
]
CASES = {
    "chat": ([{"role": "user", "content": "What is the capital of France?"}], {}),
    "odd": (ODD[3], {}),
    "repetition": ("One, one, one, one,", {"repetition_penalty": 1.5}),
    "frequency": ("One, one, one, one,", {"frequency_penalty": 1, "presence_penalty": 0.5}),
}


@pytest.fixture(scope="module")
def server():
    models = {"chat": (SMOLLM2, "F32"), "embed": (MINILM, "F32"), "vision": (SMOLVLM, "F16")}
    with serve(*(f"{name}={converted(*each)}" for name, each in models.items()), "--threads", 1) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai_client(server)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = checkpoint(SMOLLM2)
    usual = {"name": folder, "folder": folder, "template": {}, "do_sample": False, "max_new_tokens": 10}
    cases = {key: ("write", usual | {"prompt": prompt} | options) for key, (prompt, options) in CASES.items()}
    cases["tokens"] = "tokenize", {"folder": folder, "texts": ODD}
    return ask_transformers(cases, tmp_path_factory.mktemp("oracle"))


def test_tokens_are_those_of_transformers(server, expected):
    found = [server.http.post("/v1/tokenize", json={"model": "chat", "text": text}).json() for text in ODD]
    assert [each["tokens"] for each in found] == expected["tokens"]


def test_a_chat_has_the_answer_and_the_scores_of_transformers(client, expected):
    reply = client.chat.completions.create(
        model="chat", messages=CASES["chat"][0], temperature=0, max_tokens=10, logprobs=True, top_logprobs=3
    )
    wanted, [choice] = expected["chat"], reply.choices
    likeliest = [[each.logprob for each in token.top_logprobs] for token in choice.logprobs.content]

    assert (choice.message.content, choice.finish_reason) == (wanted["text"], "stop")
    assert [reply.usage.prompt_tokens, reply.usage.completion_tokens] == wanted["usage"]
    np.testing.assert_allclose(likeliest, wanted["likeliest"][wanted["usage"][0] - 1 : -1], atol=2e-3)


@pytest.mark.parametrize("case", ["odd", "repetition", "frequency"])
def test_a_completion_has_the_answer_and_the_scores_of_transformers(client, expected, case):
    prompt, options = CASES[case]
    [choice] = client.completions.create(
        model="chat", prompt=prompt, temperature=0, max_tokens=10, echo=True, logprobs=0, extra_body=options
    ).choices

    assert choice.text == prompt + expected[case]["text"]
    np.testing.assert_allclose(choice.logprobs.token_logprobs[1:], expected[case]["logprobs"], atol=2e-3)


def test_embeddings_are_those_of_sentence_transformers(client, tmp_path):
    texts = [
        "A cat sat on the mat.",
        "Zoë's 12345 € 東京 e\u0301!",
        "word " * 200,
        "Rain, all day. " * 20_000,
    ]
    texts += [f"Number {number}" for number in range(40)]
    case = {"kind": "SentenceTransformer", "folder": str(checkpoint(MINILM)), "method": "encode"}
    (cases := tmp_path / "cases.json").write_text(json.dumps([case | {"inputs": texts, "arguments": {}}]))
    subprocess.run(
        [transformers_python(), TESTS / "oracles/sentence_transformers_oracle.py", cases, cases], check=True
    )
    # The checkpoint's own limit of 256 tokens is not in a GGUF file.
    reply = client.embeddings.create(model="embed", input=texts, extra_body={"truncate_prompt_tokens": 256})

    [wanted] = json.loads(cases.read_text())
    np.testing.assert_allclose([each.embedding for each in reply.data], wanted["values"], atol=1e-3)


def test_embeddings_obey_their_fields(client):
    def embed(text, **fields):
        return client.embeddings.create(model="embed", input=text, extra_body=fields)

    raw = np.array(embed("A cat.", normalize=False).data[0].embedding)
    assert embed("A cat.", dimensions=8).data[0].embedding == pytest.approx(raw[:8] / np.linalg.norm(raw[:8]))
    assert np.linalg.norm(raw) > 2
    assert embed("word " * 600).usage.prompt_tokens == 512
    with pytest.raises(openai.BadRequestError, match="over 512 tokens"):
        embed("word " * 600, truncate=False)
    with pytest.raises(openai.BadRequestError, match="outside the vocabulary"):
        embed([[40_000]])


def part_for(picture):
    picture.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def ask(client, *parts, later=(), **options):
    content = [{"type": "text", "text": each} if isinstance(each, str) else part_for(each) for each in parts]
    messages = [{"role": "user", "content": content}, *later]
    return client.chat.completions.create(model="vision", messages=messages, temperature=0, **options)


def test_a_picture_is_seen_as_transformers_sees_it_and_is_cached(client, tmp_path):
    picture, question = Image.new("RGB", (400, 200), "white"), "What colour is the circle?"
    ImageDraw.Draw(picture).ellipse((130, 30, 270, 170), "red")
    picture.save(file := tmp_path / "circle.png")
    python = converter_variables()["TENSORGATE_EXPORT_PYTHON"]
    later = [{"role": "assistant", "content": "Red."}, {"role": "user", "content": "And its background?"}]
    oracle = [python, TESTS / "gguf/picture_oracle.py", checkpoint(SMOLVLM), file, "1", question]
    oracle += [each["content"] for each in later]
    wanted = json.loads(subprocess.run(oracle, check=True, stdout=subprocess.PIPE).stdout)

    first = ask(client, picture, question, max_tokens=1)
    read = first.usage.prompt_tokens
    assert "red" in first.choices[0].message.content.lower()

    second = ask(client, picture, question, later=later, max_tokens=1, logprobs=True)
    [choice] = second.choices
    assert second.usage.prompt_tokens_details.cached_tokens >= read
    assert (choice.message.content, second.usage.prompt_tokens) == (wanted["text"], wanted["prompt_tokens"])
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(wanted["logprobs"], abs=0.05)

    tagged = ask(client, picture, "Is the <image> red?", max_tokens=1).usage
    assert read - 20 < tagged.prompt_tokens_details.cached_tokens < tagged.prompt_tokens < read + 20


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([Image.new("RGB", (900, 1)), "What?"], "200 times longer"),
        ([Image.new("RGB", (9, 9)), "word " * 8000], "with its pictures"),
    ],
)
def test_pictures_that_cannot_be_read_get_a_400(client, parts, message):
    with pytest.raises(openai.BadRequestError, match=message):
        ask(client, *parts)


def test_pictures_are_refused_by_their_headers_alone(server):
    part = part_for(Image.new("1", (8192, 8192)))
    part["image_url"]["url"] = part["image_url"]["url"][: len("data:image/png;base64,") + 80]

    def refusal(*content):
        body = {"model": "vision", "messages": [{"role": "user", "content": content}]}
        return server.http.post("/v1/chat/completions", json=body).json()["error"]["message"]

    assert "pixels in all" in refusal(*[part] * 5)
    assert "with its pictures" in refusal(part, {"type": "text", "text": "word " * 8000})
    assert "picture 1 is damaged" in refusal(part)
