"""FLAN-T5 through completions, against Transformers."""

import openai
import pytest

from tests.support.hub_models import FIRST_PULL_S, FLAN_T5, pulled
from tests.support.language import openai_client
from tests.support.server import serve
from tests.support.transformers_folders import ask_transformers, variant

pytestmark = [
    pytest.mark.system,
    pytest.mark.timeout(FIRST_PULL_S),
    pytest.mark.filterwarnings("ignore:deprecated"),
]

GERMAN, STORY = "translate English to German: How old are you?", "Write a story about a cat."
CASES = [
    (GERMAN, {"max_tokens": 20}),
    ("Répète:  Zoë's 12345 € 東京\n", {"max_tokens": 10}),
    (STORY, {"max_tokens": 12, "repetition_penalty": 1.5}),
    (STORY, {"max_tokens": 12, "frequency_penalty": 1}),
    (GERMAN, {"max_tokens": 12, "min_tokens": 10}),
    (GERMAN, {"max_tokens": 6, "logit_bias": {"2739": -100}}),
    (STORY, {"max_tokens": 10, "best_of": 3}),
    (GERMAN, {"max_tokens": 20, "best_of": 2, "length_penalty": 2}),
    (STORY, {"model": "summarizer"}),
    (GERMAN, {"model": "summarizer"}),
]
SUMMARIZER = {"num_beams": 3, "early_stopping": True, "length_penalty": 2.0, "no_repeat_ngram_size": 2}
SUMMARIZER |= {"min_length": 9, "max_length": 14, "forced_bos_token_id": 37, "forced_eos_token_id": 1}
"""Settings of the kind that BART has."""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    changes = {"generation_config.json": SUMMARIZER}
    summarizer = variant(pulled(FLAN_T5), tmp_path_factory.mktemp("models") / "summarizer", changes)
    return {"t5": pulled(FLAN_T5), "summarizer": summarizer}


@pytest.fixture(scope="module")
def expected(folders, tmp_path_factory):
    def written(prompt, model="t5", **options):
        names = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "best_of": "num_beams"}
        given = {"name": FLAN_T5, "folder": folders[model], "kind": "AutoModelForSeq2SeqLM", "prompt": prompt}
        return "write", given | {names.get(key, key): value for key, value in options.items()}

    cases = {number: written(prompt, **options) for number, (prompt, options) in enumerate(CASES)}
    return list(ask_transformers(cases, tmp_path_factory.mktemp("oracle")).values())


@pytest.fixture(scope="module")
def api(folders):
    models = (f"{name}={folder}" for name, folder in folders.items())
    with serve(*models) as server, openai_client(server) as client:
        yield client


def complete(api, prompt, **options):
    return api.completions.create(model="t5", prompt=prompt, **{"temperature": 0} | options)


@pytest.mark.parametrize("number", range(len(CASES)))
def test_a_completion_is_what_transformers_writes(expected, api, number):
    (prompt, options), wanted = CASES[number], expected[number]
    reply = complete(api, prompt, logprobs=2, extra_body=options)
    assert reply.choices[0].text == wanted["text"]
    assert [reply.usage.prompt_tokens, reply.usage.completion_tokens] == wanted["usage"]
    scores = reply.choices[0].logprobs.token_logprobs
    assert scores[:4] == pytest.approx(wanted["logprobs"][:4], abs=2e-3)
    if "best_of" not in options:  # which OpenAI's API does not stream
        chunks = complete(api, prompt, extra_body=options, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == wanted["text"]


def test_prompts_that_run_together_each_get_their_own_answer(expected, api):
    reply = complete(api, [GERMAN, CASES[1][0]], n=3, max_tokens=10)
    assert [choice.text for choice in reply.choices] == [expected[0]["text"]] * 3 + [expected[1]["text"]] * 3


def test_a_seed_repeats_a_sample_and_a_stop_string_ends_it(expected, api):
    first, again, other = (
        complete(api, STORY, temperature=1, seed=seed, max_tokens=6).choices[0].text for seed in (1, 1, 2)
    )
    assert first == again != other
    opening, stop, _ = expected[0]["text"].split(maxsplit=2)
    assert complete(api, GERMAN, stop=f" {stop}").choices[0].text == opening


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        (GERMAN, {"echo": True, "logprobs": 1}, "no logprobs for its prompt"),
        ("cat " * 512, {}, "maximum context length is 512"),
        (GERMAN, {"max_tokens": 513}, "maximum context length is 512"),
    ],
    ids=["echo", "prompt", "answer"],
)
def test_what_it_cannot_do_is_refused(api, prompt, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        complete(api, prompt, **options)


def test_a_chat_is_sent_to_completions(api):
    with pytest.raises(openai.BadRequestError, match="call /v1/completions"):
        api.chat.completions.create(model="t5", messages=[{"role": "user", "content": "Hi"}])
