"""A KV cache with no `cache_size`, on a host that has little memory."""

import asyncio

import pytest

from tensorgate.backends import Call, Context
from tensorgate.backends.text_generation import cache_budget
from tensorgate.backends.text_generation.model import LanguageModel
from tensorgate.config.generative import TextOptions
from tensorgate.config.specs import ModelSpec
from tensorgate.core import footprint
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.tasks.generation import GENERATE, GenerateRequest, Sampling
from tensorgate.errors import Overloaded
from tests.support.hub_models import DISTILGPT2, FIRST_PULL_S, pulled

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

TOKEN_BYTES = 6 * 2 * 768 * 4


@pytest.fixture
def stats():
    return Stats("m", 1, "")


@pytest.fixture
def model(stats):
    context = Context(ModelSpec(name="m"), ThreadPool(1), stats, TextOptions())
    return LanguageModel(pulled(DISTILGPT2, "fp32"), context)


@pytest.fixture
def answers(model, monkeypatch):
    """For each request, its texts or its error, when the cache may hold this many tokens."""
    monkeypatch.setattr(cache_budget, "_FRESH_S", -1)

    async def answer(prompts, length):
        greedy = Sampling(temperature=0, ignore_eos=True)
        request = GenerateRequest(prompts=prompts, sampling=greedy, max_tokens=length)
        [update] = [each async for each in model.stream(request, Call(task=GENERATE))]
        return [piece.parts for piece in update.pieces]

    async def together(requests):
        found = await asyncio.gather(*(answer(*each) for each in requests), return_exceptions=True)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})  # the batch's last step
        return found

    def answers(tokens, *requests):
        monkeypatch.setattr(cache_budget, "cache_limit", lambda *_: tokens * TOKEN_BYTES)
        return asyncio.run(together(requests))

    return answers


def repeating(first, length):
    return [first + place % 5 for place in range(length)]


def test_prompts_wait_for_room_and_get_their_usual_answers(answers, stats):
    requests = [([repeating(1000 + 10 * number, 50)], 8) for number in range(8)]
    in_turn = answers(200, *requests)
    assert stats.gauges["kv_cache_bytes"] == 3 * 64 * TOKEN_BYTES
    assert in_turn == answers(10_000, *requests)
    assert stats.gauges["kv_cache_bytes"] >= 8 * 64 * TOKEN_BYTES
    assert len(set(map(str, in_turn))) == 8


def test_a_prompt_that_is_too_long_by_itself_is_refused_before_it_takes_memory(answers, stats):
    refused, served = answers(200, ([repeating(4000, 1000)], 2), ([repeating(5000, 20)], 2))
    assert (type(refused), type(served)) == (Overloaded, list)
    assert "does not fit the 7 MiB that the free memory leaves" in str(refused)
    assert stats.gauges["kv_cache_bytes"] < 1000 * TOKEN_BYTES


def test_when_answers_outgrow_the_cache_only_the_youngest_is_refused(answers, monkeypatch):
    monkeypatch.setattr(cache_budget.CacheBudget, "need", lambda *_, **__: 1)  # as if they were far longer
    old, young = ([repeating(2000, 60)], 12), ([repeating(3000, 60)], 12)
    served, refused = answers(150, old, young)
    assert [served] == answers(10_000, old)
    assert isinstance(refused, Overloaded)


@pytest.mark.parametrize(
    ("kind", "free", "taken"), [("available", 400, "written"), ("addressable", 800, "allocated")]
)
def test_the_limit_does_not_move_as_the_cache_is_allocated_and_written_to(monkeypatch, kind, free, taken):
    budget, host = cache_budget.CacheBudget(pulled(DISTILGPT2, "fp32") / "openvino_model.xml", {}), {}
    monkeypatch.setattr(cache_budget, "_FRESH_S", -1)
    monkeypatch.setattr(footprint, "resident_bytes", lambda: 50 + host["written"])
    monkeypatch.setattr(footprint, f"{kind}_bytes", lambda: free - host[taken])
    for host["allocated"], host["written"] in ((0, 0), (300, 0), (300, 200)):
        assert budget.limit(host["allocated"]) == 300
