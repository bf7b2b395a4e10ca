"""Language models, against Transformers with the same settings. distilgpt2's logits are all negative."""

import pytest

from tests.support.hub_models import DISTILGPT2, FIRST_PULL_S, SMOLLM2, pulled
from tests.support.language import openai_client, write_llm_graph
from tests.support.server import serve
from tests.support.transformers_folders import ask_transformers, variant

# The warning is the client's word on completions.
pytestmark = [
    pytest.mark.system,
    pytest.mark.timeout(FIRST_PULL_S),
    pytest.mark.filterwarnings("ignore:deprecated"),
]

CONFIG, TOKENIZER = "generation_config.json", "tokenizer_config.json"
COMMA, PERIOD, THE, TO, LIVE, NEWLINE = 11, 13, 262, 284, 2107, 198
TEMPLATE = """{{ bos_token }}{{ pad_token }} {{ unk_token }} {{ sep_token }} {{ mask_token is defined }}
{{ image_token }} {{ documents is none }} {{ tools | tojson }} {{ mood }}
{% for message in messages %}
    {% if message.tool_calls %}{{ message.tool_calls[0].function.arguments | tojson }}{% endif %}
{{ message.role }} {{ message.name }}: {{ message.content }}
{% endfor %}
{% if add_generation_prompt %}<tool_call> assistant: I{% endif %}"""
FOLDERS = {
    "plain": {
        "chat_template.jinja": TEMPLATE,
        TOKENIZER: {
            "pad_token": "<|endoftext|>",
            "sep_token": "?",
            "extra_special_tokens": {"image_token": "@"},
        },
        "special_tokens_map.json": {"unk_token": {"content": "#"}},
    },
    "penalised": {
        CONFIG: {"do_sample": False, "repetition_penalty": 1.3, "max_new_tokens": 25}
        | {"eos_token_id": [50256, PERIOD]},
        TOKENIZER: {"add_prefix_space": True, "add_bos_token": True},
        "config.json": {},
        "tokenizer.json": {},
    },
    "banning": {
        CONFIG: {"do_sample": False, "no_repeat_ngram_size": 2, "bad_words_ids": [[TO, LIVE], [NEWLINE]]}
        | {"suppress_tokens": [THE], "begin_suppress_tokens": [COMMA, TO], "max_length": 40}
        | {"min_new_tokens": 12, "eos_token_id": PERIOD, "stop_strings": [" United"]}
    },
    "beams": {CONFIG: {"num_beams": 3, "max_new_tokens": 12, "no_repeat_ngram_size": 2, "length_penalty": 2}},
}
LIFE, LONG = "The meaning of life is", " ".join(f"Day {n} was wet." for n in range(120))
ODD = [
    "",
    " ",
    "\n\n a  b\t",
    "Zoë's 12345 € 東京 🙂 e\u0301",
    "a<|endoftext|> b <|im_start|>c",
    "\x00\ufeff",
    LONG * 3,
]
GREEDY = {"temperature": 0, "max_tokens": 40}
COMPLETIONS = [
    *(("plain", prompt, GREEDY) for prompt in (LIFE, LONG, ODD[3], " ")),
    ("plain", LIFE, GREEDY | {"frequency_penalty": 2}),
    ("plain", LIFE, GREEDY | {"presence_penalty": 2}),
    ("plain", LIFE, GREEDY | {"presence_penalty": -0.5, "frequency_penalty": 0.7}),
    ("plain", LONG, GREEDY | {"repetition_penalty": 1.1}),
    ("plain", LIFE, GREEDY | {"repetition_penalty": 1.01, "frequency_penalty": 0.5, "presence_penalty": 0.5}),
    *(
        (folder, prompt, {})
        for folder in ("penalised", "banning", "beams")
        for prompt in (LIFE, "I am in the")
    ),
    ("penalised", LIFE, {"repetition_penalty": 1, "frequency_penalty": 1, "max_tokens": 30}),
    ("penalised", LIFE, {"min_tokens": 24}),
    ("banning", "The President of the", {}),
    ("penalised", LIFE, {"best_of": 2, "max_tokens": 8}),
    ("plain", LIFE, GREEDY | {"logit_bias": {str(TO): -100, str(THE): -1.5, str(LIVE): 4}}),
    ("beams", LIFE, {"logit_bias": {str(TO): -100, str(COMMA): 2}}),
    ("beams", LONG, {"repetition_penalty": 1.2, "min_tokens": 5}),
]
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "<é>", "parameters": {"type": "object"}}}
]


def chat(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "user", "name": "Ann", "content": " Hi {{ 1 }}\n"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "wet"},
    ]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("folders"), pulled(DISTILGPT2, "fp32")
    return {name: variant(model, root / name, changes) for name, changes in FOLDERS.items()}


@pytest.fixture(scope="module")
def expected(folders, tmp_path_factory):
    def written(folder, prompt, options):
        names = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "best_of": "num_beams"}
        options = {names.get(key, key): value for key, value in options.items() if key != "temperature"}
        return "write", {"name": DISTILGPT2, "folder": folders[folder], "prompt": prompt} | options

    cases = {str(number): written(*case) for number, case in enumerate(COMPLETIONS)}
    cases["chat"] = written(
        "plain", chat({"a": "é"}), GREEDY | {"template": {"tools": TOOLS, "mood": "calm"}}
    )
    for name, folder in (folders | {"smol": pulled(SMOLLM2)}).items():
        cases[name] = "tokenize", {"folder": folder, "texts": ODD}
    return ask_transformers(cases, tmp_path_factory.mktemp("oracle"))


@pytest.fixture(scope="module")
def server(folders, expected, tmp_path_factory):
    """`penalised` has its files in UTF-16."""
    root, wide = tmp_path_factory.mktemp("served"), tmp_path_factory.mktemp("wide") / "model"
    variant(pulled(DISTILGPT2, "fp32"), wide, FOLDERS["penalised"], "utf-16")
    for name, folder in (folders | {"penalised": wide, "smol": pulled(SMOLLM2)}).items():
        write_llm_graph(root / name, folder, "enable_prefix_caching: true", plugin_config="{}")
    with serve(root) as running:
        yield running


@pytest.fixture
def api(server):
    with openai_client(server) as client:
        yield client


@pytest.mark.parametrize("number", range(len(COMPLETIONS)))
def test_a_completion_is_what_transformers_writes(api, expected, number):
    (model, prompt, options), wanted = COMPLETIONS[number], expected[str(number)]
    reply = api.completions.create(model=model, prompt=prompt, extra_body=options)
    assert reply.choices[0].text == wanted["text"]
    assert [reply.usage.prompt_tokens, reply.usage.completion_tokens] == wanted["usage"]
    if "best_of" not in options:  # which OpenAI's API does not stream
        chunks = api.completions.create(model=model, prompt=prompt, extra_body=options, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == wanted["text"]


def test_a_template_gets_the_variables_that_transformers_gives_it(api, expected):
    more = {"chat_template_kwargs": {"mood": "calm"}}
    reply = api.chat.completions.create(
        model="plain", messages=chat('{"a": "é"}'), tools=TOOLS, logprobs=True, extra_body=more, **GREEDY
    )
    (read, _), [choice] = expected["chat"]["usage"], reply.choices
    assert (reply.usage.prompt_tokens, choice.message.content) == (read, expected["chat"]["text"])
    assert choice.logprobs.content[0].logprob == pytest.approx(
        expected["chat"]["logprobs"][read - 1], abs=1e-3
    )


@pytest.mark.parametrize("number", [0, 1, 3, 4, len(COMPLETIONS) - 2])
@pytest.mark.parametrize("more", [{"logprobs": 0}, {"logprobs": 3, "echo": True}])
def test_logprobs_are_the_models_own(api, expected, number, more):
    (model, prompt, options), wanted = COMPLETIONS[number], expected[str(number)]
    scores = api.completions.create(model=model, prompt=prompt, **options, **more).choices[0].logprobs
    ours = scores.token_logprobs[1:] if more["logprobs"] else scores.token_logprobs
    assert len(ours) == (len(wanted["logprobs"]) if more["logprobs"] else wanted["usage"][1])
    assert ours == pytest.approx(wanted["logprobs"][-len(ours) :], abs=2e-3)
    if more["logprobs"]:
        for top, best in zip(scores.top_logprobs[1:], wanted["likeliest"], strict=True):
            assert sorted(top.values(), reverse=True)[:3] == pytest.approx(best, abs=2e-3)


@pytest.mark.parametrize("more", [{}, {"top_p": 0.9, "top_k": -1, "min_p": 0.1}])
@pytest.mark.parametrize("logprobs", [0, 2], ids=["batched", "stepwise"])
def test_samples_follow_the_models_probabilities(api, expected, more, logprobs):
    """At a temperature of 0.5, the odds of the likeliest token against the next are squared."""
    first, second, _ = expected["0"]["likeliest"][expected["0"]["usage"][0] - 1]
    options = {"prompt": LIFE, "n": 20, "max_tokens": 1, "temperature": 0.5, "logprobs": logprobs}
    drawn = [
        choice.logprobs.token_logprobs[0]
        for seed in range(0, 120, 20)
        for choice in api.completions.create(model="plain", seed=seed, extra_body=more, **options).choices
    ]
    best, next_best = (sum(abs(each - score) < 2e-3 for each in drawn) for score in (first, second))
    assert best + next_best > 20
    assert best / (best + next_best) == pytest.approx(1 / (1 + 2.718 ** (2 * (second - first))), abs=0.17)


@pytest.mark.parametrize("model", ["plain", "penalised", "smol"])
def test_odd_texts_have_the_tokens_that_transformers_gives(server, expected, model):
    reply = server.http.post("/v1/tokenize", json={"model": model, "text": ODD})
    assert reply.json()["tokens"] == expected[model]
