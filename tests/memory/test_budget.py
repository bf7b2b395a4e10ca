"""Loading on first use and eviction, by the memory that this process really holds."""

import asyncio
import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorgate
from tensorgate.config.sizes import parse_size
from tensorgate.errors import ConfigError, DeadlineExceeded, Unavailable
from tensorgate.repository.residency import budget
from tests.support import ir_models, pipelines
from tests.support.memory import MIB, WEIGHT, engine_with, fetch, heavy_python, level, resident
from tests.support.models import add, write
from tests.support.ovms import write_config
from tests.support.server import eventually

X = np.zeros((1, 2), np.float32)
ONE, TWO = 1.5 * WEIGHT, 2.5 * WEIGHT


@pytest.fixture
def models(tmp_path):
    """a, b and c add 1, 2 and 3."""
    for amount, name in enumerate("abc", 1):
        write(tmp_path / "models" / name / "1/model.py", heavy_python(tmp_path, name, amount))
    return tmp_path / "models"


def added(engine, name, **options):
    (output,) = engine.infer(name, {"x": X}, **options).values()
    return output[0, 0]


def loads(models, name):
    file = models.parent / f"{name}.loads"
    return len(file.read_text()) if file.exists() else 0


def test_models_load_on_first_use_and_the_least_recently_used_goes(models):
    with engine_with(TWO, models) as engine:
        assert engine.models() == {"a": [1], "b": [1], "c": [1]}
        assert [loads(models, name) for name in "abc"] == [0, 0, 0]
        assert [added(engine, name) for name in "abac"] == [1, 2, 1, 3]
        assert resident(engine) == {"a", "c"}
        assert added(engine, "b") == 2
        assert resident(engine) == {"b", "c"}
        assert [loads(models, name) for name in "abc"] == [1, 2, 1]
        assert level(engine, "used_bytes") <= level(engine, "budget_bytes")


def test_metadata_loads_a_model_once_and_is_remembered(models):
    with engine_with(ONE, models) as engine:
        assert list(engine.metadata("a").signature().inputs) == ["x"]
        added(engine, "b")
        assert list(engine.metadata("a").signature().inputs) == ["x"]
        assert (resident(engine), loads(models, "a")) == ({"b"}, 1)


def test_simultaneous_first_requests_share_one_load_that_outlives_an_impatient_one(models):
    (hold := models.parent / "a.hold-load").touch()

    async def crowd(engine):
        calls = [asyncio.create_task(engine.infer_async("a", {"x": X + n})) for n in range(20)]
        with pytest.raises(DeadlineExceeded):
            await engine.infer_async("a", {"x": X}, timeout=0.01)
        calls.pop().cancel()
        hold.unlink()
        return [output[0, 0] for answer in await asyncio.gather(*calls) for output in answer.values()]

    with engine_with(TWO, models) as engine, ThreadPoolExecutor(4) as pool:
        blocked = [pool.submit(added, engine, "a") for _ in range(4)]
        assert asyncio.run(crowd(engine)) == list(range(1, 20))
        assert [call.result() for call in blocked] == [1] * 4
    assert loads(models, "a") == 1


def test_every_answer_is_its_own_while_threads_fight_over_room(models):
    with engine_with(TWO, models) as engine, ThreadPoolExecutor(3) as pool:
        names = np.random.default_rng(0).choice(list("abc"), 40).tolist()
        assert list(pool.map(lambda name: added(engine, name), names)) == ["_abc".index(n) for n in names]


def test_pinned_models_load_at_once_and_stay(models):
    with engine_with(TWO, models, pin="a") as engine:
        assert resident(engine) == {"a"}
        assert [added(engine, name) for name in "bcb"] == [2, 3, 2]
        assert (resident(engine), loads(models, "a")) == ({"a", "b"}, 1)


def test_a_config_file_pins_and_unpins_without_a_reload(models):
    def configure(pinned):
        entries = ({"name": name, "base_path": name, "pinned": name == pinned} for name in "abc")
        return write_config(models / "config.json", *entries)

    with engine_with(TWO, configure("a"), poll_seconds=0) as engine:
        assert resident(engine) == {"a"}
        configure("b")
        assert engine.reload() == []
        eventually(lambda: resident(engine) == {"a", "b"})
        added(engine, "c")
        assert (resident(engine), loads(models, "a")) == ({"b", "c"}, 1)


def test_a_call_in_flight_keeps_its_model_and_another_waits_for_the_room(models, monkeypatch):
    (hold := models.parent / "a.hold-run").touch()
    with engine_with(ONE, models) as engine, ThreadPoolExecutor(2) as pool:
        running = pool.submit(added, engine, "a")
        eventually((models.parent / "a.running").exists)
        with monkeypatch.context() as patch:
            patch.setattr(budget, "PATIENCE_S", 0)
            with pytest.raises(Unavailable, match=r"'b' does not fit .* retry later"):
                added(engine, "b")
        assert resident(engine) == {"a"}
        waiting = pool.submit(added, engine, "b")
        hold.unlink()
        assert (running.result(), waiting.result()) == (1, 2)


def test_an_open_stream_keeps_its_model(models):
    write(models / "s/model.py", heavy_python(models.parent, "s", 9, streams=True))
    with engine_with(TWO, models) as engine:
        answers = engine.stream("s", {"x": X})
        next(answers)
        assert [added(engine, name) for name in "ab"] == [1, 2]
        assert resident(engine) == {"s", "b"}
        assert list(answers) == []
        assert [added(engine, name) for name in "ba"] == [2, 1]
        assert resident(engine) == {"a", "b"}


def test_an_open_sequence_keeps_its_model(models):
    ir_models.save(models / "sum/1", ir_models.horner())
    entries = [
        {"name": name, "base_path": name, "stateful": name == "sum"} for name in ("a", "b", "c", "sum")
    ]
    config = write_config(models / "config.json", *entries)

    def steps(engine, between):
        for place in ({"start": True}, {}, {"end": True}):
            step = tensorgate.SequenceStep(7, **place)
            yield engine.infer("sum", {"x": np.float32([1])}, sequence=step)["y"][0]
            between()

    with tensorgate.Engine(config) as plain:
        expected = list(steps(plain, lambda: None))
    with engine_with(TWO, config) as engine:
        assert list(steps(engine, lambda: [added(engine, name) for name in "abc"])) == expected
        assert "sum" not in resident(engine)


def test_a_model_that_cannot_fit_says_so_and_is_not_tried_again_at_once(models):
    write(models / "huge/model.py", heavy_python(models.parent, "huge", 9, size=3 * WEIGHT))
    with engine_with(TWO, models) as engine:
        for _ in range(2):
            with pytest.raises(
                Unavailable, match=r"'huge' does not fit .* at least 1[12]\d.* raise the budget"
            ):
                added(engine, "huge")
            assert added(engine, "a") == 1
        assert (loads(models, "huge"), loads(models, "a")) == (1, 1)


def test_a_refusal_ends_when_what_took_the_room_has_gone(models):
    with engine_with(ONE, models) as engine:
        ballast = np.ones(WEIGHT, np.uint8)
        with pytest.raises(Unavailable, match="does not fit"):
            added(engine, "a")
        del ballast
        eventually(lambda: fetch(engine, "/v2/models/a/ready").is_success)
        assert added(engine, "a") == 1


def test_files_larger_than_the_budget_are_refused_unread(models):
    with (models / "b/1/weights.bin").open("wb") as sparse:
        sparse.truncate(2**36)
    os.utime(models / "b/1/weights.bin", (1, 1))  # as a finished copy would be
    with engine_with(ONE, models) as engine:
        added(engine, "a")
        with pytest.raises(Unavailable, match="at least 65,536"):
            added(engine, "b")
        assert (resident(engine), loads(models, "b")) == ({"a"}, 0)


def test_growth_elsewhere_in_the_process_evicts_idle_models(models):
    with engine_with(TWO, models) as engine:
        assert [added(engine, name) for name in "ab"] == [1, 2]
        ballast = np.ones(WEIGHT, np.uint8)
        eventually(lambda: resident(engine) == {"b"})
        del ballast


def test_the_memory_of_an_isolated_model_counts(models):
    entries = [{"name": name, "base_path": name, "isolation": "process"} for name in "ab"]
    with engine_with(2.75 * WEIGHT, write_config(models / "config.json", *entries)) as engine:
        assert [added(engine, name) for name in "ab"] == [1, 2]
        assert resident(engine) == {"b"}


def test_a_pipeline_works_although_its_models_do_not_fit_together(models):
    nodes = [
        pipelines.node("first", "a", {"x": "request.v"}, "output"),
        pipelines.node("second", "b", {"x": "first.output"}, "output"),
    ]
    both = pipelines.pipeline("both", nodes, {"y": "second.output"})
    with engine_with(ONE, pipelines.write_config(models, [both], dict.fromkeys("ab"))) as engine:
        for _ in range(2):
            assert engine.infer("both", {"v": X})["y"][0, 0] == 3
        assert resident(engine) == {"b", "both"}


@pytest.mark.parametrize("state", ["never used", "resident", "evicted"])
def test_a_new_version_takes_over_and_a_broken_one_does_not(models, state):
    with engine_with(TWO, models, poll_seconds=0) as engine:
        for name in {"never used": "", "resident": "a", "evicted": "abc"}[state]:
            added(engine, name)
        write(models / "a/2/model.py", heavy_python(models.parent, "a", 10))
        assert engine.reload() == []
        assert added(engine, "a") == 10
        write(models / "a/3/model.py", "raise ValueError('broken')")
        assert "broken" in str(*engine.reload())
        assert [added(engine, name) for name in "bc"] == [2, 3]
        assert "a" not in resident(engine)
        assert (added(engine, "a"), engine.models()["a"]) == (10, [2])


def test_a_version_that_is_held_back_stays_out_after_an_eviction(models):
    checked = {"replay": "always", "settle_seconds": 0}
    entries = [{"name": name, "base_path": name, "rollout": checked} for name in "abc"]
    with engine_with(TWO, write_config(models / "config.json", *entries), poll_seconds=0) as engine:
        assert [added(engine, name) for name in "abc"] == [1, 2, 3]
        write(models / "a/2/model.py", heavy_python(models.parent, "a", "np.nan"))
        assert "NaN" in str(*engine.reload())
        assert [added(engine, name) for name in "bc"] == [2, 3]
        assert "a" not in resident(engine)
        assert (added(engine, "a"), engine.models()["a"]) == (1, [1])


def test_a_version_that_proves_broken_on_first_use_yields_to_the_one_before(models):
    write(models / "a/2/model.py", "raise ValueError('broken')")
    write(models / "bad/model.onnx", "not a model")
    with engine_with(TWO, models, poll_seconds=0) as engine:
        assert (added(engine, "a"), engine.models()["a"]) == (1, [1])
        with pytest.raises(tensorgate.Error, match="cannot load"):
            added(engine, "bad")
        assert "bad" not in engine.models()


def test_the_only_good_copy_of_a_model_is_not_evicted(models):
    with engine_with(TWO, models, poll_seconds=0) as engine:
        added(engine, "a")
        write(models / "a/1/model.py", "raise ValueError('broken')")
        assert engine.reload()
        assert [added(engine, name) for name in "bcba"] == [2, 3, 2, 1]


def test_a_dormant_model_whose_files_changed_since_the_last_poll_answers_from_the_new_ones(models):
    with engine_with(ONE, models, poll_seconds=0) as engine:
        assert [added(engine, name) for name in "ab"] == [1, 2]
        shutil.rmtree(models / "a/1")
        write(models / "a/2/model.onnx", add(20))
        assert (added(engine, "a"), engine.models()["a"]) == (20, [2])


def test_a_python_model_that_was_frozen_at_the_start_is_freed_too(tmp_path):
    code = "import weakref, pathlib\nclass Weights: pass\nW = Weights()\n"
    code += f"weakref.finalize(W, pathlib.Path({str(tmp_path / 'freed')!r}).touch)\n"
    with tensorgate.Engine(write(tmp_path / "m.py", code + "def predict(x: int) -> int: return x")):
        gc.freeze()
    assert (tmp_path / "freed").exists()


def test_a_budget_below_the_process_itself_is_refused(models):
    with pytest.raises(ConfigError, match="covers the whole process"):
        tensorgate.Engine(models, memory_budget="1MiB")


@pytest.mark.parametrize(
    ("text", "size"),
    [(12, 12), ("12", 12), ("512MiB", 512 * MIB), (" 4 gi", 2**32), ("1.5GB", 15 * 10**8), ("2k", 2000)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1G", "4 gigs", "1e9", "nan", "1,5GB", "4iB", "9" * 400, True])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(ConfigError, match="is not a size"):
        parse_size(text)
