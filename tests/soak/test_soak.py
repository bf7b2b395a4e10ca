"""The short soak, and proof that its judge can say no."""

import asyncio
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from soak.ledger import Answer, Ledger, Outcome, Refused
from soak.overload import Overload
from soak.run import Plan, Record
from soak.server import Usage
from soak.verdicts import judge


@pytest.mark.timeout(300)
@pytest.mark.system
def test_every_answer_is_right_under_every_fault():
    command = [sys.executable, "-m", "soak", "--short"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "24 of 24 kinds" in result.stdout


def outcome_of(reply, model="swapped", ledger=None):
    """`reply` makes an answer or an exception of the request's number."""

    async def send(number):
        if isinstance(answer := reply(number), Exception):
            raise answer
        return answer

    ledger = ledger or Ledger()
    before = ledger.counts.copy()
    asyncio.run(ledger.ask("test", model, send))
    [(_, outcome)] = ledger.counts - before
    return outcome


def right(number, version=1):
    return Answer([number + 2, version], "swapped", version, str(number))


SPOILED = {
    "another request's values": lambda n: right(n)._replace(values=[n + 3, 1]),
    "another request's id": lambda n: right(n)._replace(id=str(n + 1)),
    "another model's name": lambda n: right(n)._replace(model="plain"),
    "a version that did not compute it": lambda n: right(n)._replace(version=2),
    "a version that was never sound": lambda n: right(n, 2),
    "NaN": lambda n: Answer([n + 2, float("nan")]),
    "too few values": lambda n: Answer([n + 2]),
    "no outputs": lambda n: KeyError("outputs"),
}


@pytest.mark.parametrize("spoiled", SPOILED.values(), ids=SPOILED)
def test_a_wrong_answer_is_caught(spoiled):
    assert (outcome_of(right), outcome_of(spoiled)) == (Outcome.RIGHT, Outcome.WRONG)


def test_a_retired_version_may_only_finish_what_it_had_begun():
    ledger = Ledger()

    def retired_meanwhile(number):
        ledger.allow_only("swapped", 2)
        return right(number)

    assert outcome_of(retired_meanwhile, ledger=ledger) is Outcome.RIGHT
    assert outcome_of(right, ledger=ledger) is Outcome.WRONG
    assert outcome_of(lambda n: Answer([n + 3, 1 + 1]), "pipeline", ledger) is Outcome.WRONG
    assert outcome_of(lambda n: Answer([n + 3, 2 + 1]), "pipeline", ledger) is Outcome.RIGHT


def test_a_refusal_is_excused_only_for_its_model_status_and_time():
    ledger = Ledger()
    with ledger.excusing("isolated", 503):
        assert outcome_of(lambda n: Refused(503, ""), "isolated", ledger) is Outcome.EXCUSED
        assert outcome_of(lambda n: Refused(500, ""), "isolated", ledger) is Outcome.FAILED
        assert outcome_of(lambda n: Refused(503, ""), "swapped", ledger) is Outcome.FAILED
        assert outcome_of(lambda n: ConnectionError(), "isolated", ledger) is Outcome.SILENT
    assert outcome_of(lambda n: Refused(503, ""), "isolated", ledger) is Outcome.FAILED


def ledger_with(right=1_000_000, other=None, route="test"):
    ledger = Ledger()
    ledger.counts.update({("test", Outcome.RIGHT): right} | ({(route, other): 1} if other else {}))
    return ledger


FLOOD = Overload(peak=50, peak_after=50, offered=500, in_time=45, neighbour_waits_s=[0.01] * 100)
SOUND = Record(ledger_with(), Counter(swap=3), usage=[Usage(200, 100, 30)] * 8, overload=FLOOD, exit_code=0)
FLAWS = {
    "right answers": {"ledger": ledger_with(999_999)},
    "Every route": {"ledger": ledger_with(other=Outcome.EXCUSED, route="idle")},
    "No wrong": {"ledger": ledger_with(other=Outcome.WRONG)},
    "without a reply": {"ledger": ledger_with(other=Outcome.SILENT)},
    "No failure": {"ledger": ledger_with(other=Outcome.FAILED)},
    "Every fault": {"faults": Counter(swap=3, kill=0)},
    "and passed": {"mishaps": ["swap: TimeoutError()"]},
    "traceback": {"log": ["    Traceback (most recent call last):\n"]},
    "clean exit": {"exit_code": -11},
    "Flat resources": {"usage": [Usage(200, 100, 30)] * 6 + [None] * 2},
    "Flat memory": {"usage": [Usage(200 + 5 * step, 100, 30) for step in range(8)]},
    "Flat descriptors": {"usage": [Usage(200, 100 + 3 * step, 30) for step in range(8)]},
    "Flat threads": {"usage": [Usage(200, 100, 30 + 2 * step) for step in range(8)]},
    "reached 10x": {"overload": replace(FLOOD, offered=450)},
    "80% of the peak": {"overload": replace(FLOOD, in_time=39)},
    "calls to others": {"overload": replace(FLOOD, neighbour_waits_s=[0.01] * 98 + [0.3] * 2)},
}


@pytest.mark.parametrize("promise", FLAWS)
def test_each_verdict_fails_on_its_own_flaw(promise):
    assert all(verdict.kept for verdict in judge(Plan(), SOUND))
    [broken] = [verdict for verdict in judge(Plan(), replace(SOUND, **FLAWS[promise])) if not verdict.kept]
    assert promise in broken.promise
