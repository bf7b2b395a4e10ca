"""Whatever the scheduler does with the cache, each sequence gets the answer that it would get alone."""

import random

import pytest

from tensorgate.backends.llama_cpp.context import LlamaContext
from tensorgate.backends.llama_cpp.model import Model
from tensorgate.backends.llama_cpp.scheduler import MAX_OUTPUTS, Scheduler
from tensorgate.backends.llama_cpp.sequence import Sequence
from tensorgate.backends.text_generation.settings import Decoding
from tensorgate.core import footprint
from tensorgate.core.headroom import headroom
from tensorgate.errors import Overloaded
from tests.support.gguf_files import write_tiny

VOCABULARY = 261
TOKEN_BYTES = 1036


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(write_tiny(tmp_path_factory.mktemp("gguf") / "tiny.gguf"), on_gpu=False)


def scheduler_of(model, slots=1, step=512, max_bytes=0, reuses=False):
    context = LlamaContext(
        model, slots=slots, batch_tokens=step, threads=1, in_f32=True, max_outputs=MAX_OUTPUTS
    )
    return Scheduler(context, VOCABULARY, step, max_bytes, reuses)


def sequence_of(prompt, length, scores_prompt=False):
    decoding = Decoding(do_sample=False, max_new_tokens=length)
    return Sequence(prompt, decoding, logprobs=0, scores_prompt=scores_prompt)


def run(scheduler, *sequences):
    scheduler.step(sequences)
    while scheduler.running or scheduler.waiting:
        scheduler.step([])


def scores(sequence):
    return [each.logprob for each in sequence.prompt_scores + sequence.fresh]


@pytest.mark.parametrize("reuses", [True, False])
@pytest.mark.parametrize("cache_tokens", [0, 256])
def test_answers_survive_sharing_growth_and_preemption(model, cache_tokens, reuses):
    chance, limit = random.Random(cache_tokens + reuses), (cache_tokens and 300) * TOKEN_BYTES * (1 + reuses)
    scheduler, alone = scheduler_of(model, 5, 48, limit, reuses), scheduler_of(model)
    sequences, starts, preempted = [], [[]], set()
    while len(sequences) < 40 or scheduler.running or scheduler.waiting:
        arrivals = []
        if len(sequences) < 40 and chance.random() < 0.3:
            prompt = chance.choice(starts)[: chance.randrange(120)]
            prompt += chance.choices(range(VOCABULARY), k=chance.randrange(1, 40))
            arrivals = [sequence_of(prompt, chance.randrange(1, 70), chance.random() < 0.2)]
            sequences += arrivals
            starts.append(arrivals[0].tokens)
        if scheduler.running and chance.random() < 0.01:
            chance.choice(scheduler.running).ended = True
        scheduler.step(arrivals)
        preempted |= {each for each in scheduler.waiting if each.cached is not None}
        assert scheduler.bytes <= (limit or scheduler.bytes)

    for sequence in filter(lambda each: each.finish, sequences):
        prompt, length = sequence.tokens[: sequence.prompt_length], len(sequence.fresh)
        run(alone, expected := sequence_of(prompt, length, sequence.scores_prompt))
        assert sequence.tokens == expected.tokens
        assert scores(sequence) == pytest.approx(scores(expected), abs=1e-3)
    assert sum(bool(each.finish) for each in sequences) > 30
    assert not any(each.error for each in sequences)
    assert (bool(preempted), any(each.cached for each in sequences)) == (bool(cache_tokens), reuses)


@pytest.mark.parametrize("kind", ["gemma3", "lfm2"])
def test_a_model_that_forgets_its_past_reuses_only_what_it_still_has(tmp_path, kind):
    model = Model(write_tiny(tmp_path / "tiny.gguf", kind=kind), on_gpu=False)
    chance, scheduler, alone = random.Random(0), scheduler_of(model, 5, 48, reuses=True), scheduler_of(model)
    sequences = [sequence_of([7] * 30, 9)]
    run(scheduler, *sequences)
    while len(sequences) < 50:
        if chance.random() < 0.3:
            earlier = chance.choice(sequences).tokens
            prompt = earlier[: chance.choice([300, chance.randrange(len(earlier))])]
            prompt += chance.choices(range(VOCABULARY), k=chance.randrange(1, 30))
            sequences.append(sequence_of(prompt, chance.randrange(1, 50)))
            scheduler.step(sequences[-1:])
        scheduler.step([])
    run(scheduler)

    for sequence in sequences:
        run(alone, expected := sequence_of(sequence.tokens[: sequence.prompt_length], len(sequence.fresh)))
        assert (sequence.finish, sequence.tokens) == ("length", expected.tokens)
        assert scores(sequence) == pytest.approx(scores(expected), abs=1e-3)
    assert sum(bool(each.cached) for each in sequences) > 5


def test_choices_share_a_long_prompt(model):
    choices = [sequence_of([7] * 100, 5) for _ in range(3)]
    run(scheduler_of(model, 3, 48, reuses=True), *choices)
    assert [each.cached for each in choices] == [0, 96, 96]


@pytest.mark.parametrize("max_bytes", [300 * TOKEN_BYTES, 0], ids=["stated", "default"])
def test_a_sequence_that_outgrows_the_cache_fails_alone(model, monkeypatch, max_bytes):
    if not max_bytes:
        monkeypatch.setattr(footprint, "addressable_bytes", lambda: 400 * TOKEN_BYTES)
        monkeypatch.setattr(headroom, "take", lambda *_: None)  # which would refuse anything in so little
    long, short = sequence_of([7] * 200, 100), sequence_of([8] * 20, 100)
    run(scheduler_of(model, 2, max_bytes=max_bytes), long, short)

    assert isinstance(long.error, Overloaded)
    assert (short.error, short.finish) == (None, "length")
