import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as op
import psutil
import pytest
from onnx import TensorProto
from openvino import opset15

from tensorgate.backends.openvino import runner as runner_module
from tensorgate.backends.openvino.ports import TYPES
from tensorgate.core import footprint
from tensorgate.core.servable import Call
from tensorgate.core.tensors import BF16, DTYPES
from tensorgate.errors import ConfigError, InvalidArgument, TooLarge
from tests.support import ir_models, models
from tests.support import ir_models as ir
from tests.support.server import PATIENCE_S

LARGE = runner_module.LARGE_OUTPUT_BYTES


def extremes(dtype):
    if dtype.kind == "O":
        return np.array([b"", b"\xff\0not text" * 9], dtype)
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.array([0, -1.1], dtype)


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("shape", [(), (2,), (0, 3), (2, LARGE)])
def test_every_datatype_passes_unchanged_in_any_shape(tmp_path, name, shape):
    sent = np.resize(extremes(DTYPES[name])[::-1], shape)
    sent.flags.writeable = False
    declared = [-1, 3] if shape == (0, 3) else shape
    got = ir.load(ir.save(tmp_path, ir.identity(TYPES[name], declared))).run({"x": sent}, Call())["x"]
    assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
    assert got.tolist() == sent.tolist()
    assert not np.shares_memory(got, sent)


@pytest.mark.parametrize("name", ["FP16", "BF16"])
def test_half_floats_are_read_as_the_numbers_they_are(tmp_path, name):
    x = op.parameter([2], TYPES[name], name="x")
    graph = ir.model({"wide": op.convert(x, np.float32), "twice": op.add(x, x)}, [x])
    got = ir.load(ir.save(tmp_path, graph)).run({"x": np.array([1.5, -3], DTYPES[name])}, Call())
    assert (got["wide"].tolist(), got["twice"].tolist()) == ([1.5, -3], [3, -6])


def test_a_string_identity_can_be_unloaded(tmp_path):
    """In a process of its own, because the failure is a double free."""
    file = models.write(tmp_path / "model.onnx", models.identity(TensorProto.STRING, ["n"]))
    script = """
import sys, pathlib, numpy
from tensorgate.backends import registry
from tensorgate.core import servable
from tensorgate.config.specs import ModelSpec
runner = registry.load_runner(pathlib.Path(sys.argv[1]), ModelSpec(name="m", runtime="openvino"), 1)
print(runner.run({"x": numpy.array([b"a", b"b" * 20], object)}, servable.Call())["y"].tolist())
runner.close()
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", script, file], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, str([b"a", b"b" * 20])), done.stderr


@pytest.mark.parametrize("budget", [1, 2])
def test_a_string_tensor_may_be_empty_or_hold_empty_strings(tmp_path, budget):
    runner = ir.load(ir.save(tmp_path, ir.identity(ov.Type.string, [-1, -1])), budget)
    for rows in ([[]], [[b""]], [[b"a", b""]], [[], []], [[b"", b""], [b"", b""]], [[b"a"], [b"bc"]]):
        assert runner.run({"x": np.array(rows, object)}, Call())["x"].tolist() == rows


@pytest.mark.parametrize("first", [b"a", b"\xff"])
def test_a_string_output_keeps_the_zero_bytes_that_it_ends_in(tmp_path, first):
    x = opset15.parameter([-1], np.uint8, name="x")
    strings = opset15.string_tensor_pack(np.int32([0, 3, 3]), np.int32([3, 3, 4]), x)
    runner = ir.load(ir.save(tmp_path, ir.model({"y": strings}, [x])))
    assert runner.run({"x": np.uint8([*first, 0, 0, 0])}, Call())["y"].tolist() == [
        first + b"\0\0",
        b"",
        b"\0",
    ]


def test_strings_that_openvino_would_change_or_inflate_are_refused(tmp_path):
    runner = ir.load(ir.save(tmp_path, ir.identity(ov.Type.string, [-1])))
    with pytest.raises(InvalidArgument, match="ends in a zero byte"):
        runner.run({"x": np.array([b"a\0"], object)}, Call())
    with pytest.raises(TooLarge, match="padded"):
        runner.run({"x": np.array([b"a" * 2**20] + [b""] * 2000, object)}, Call())


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.uint32])
def test_integers_that_openvino_would_wrap_are_refused(tmp_path, dtype):
    runner = ir.load(ir.save(tmp_path, ir.add([-1], dtype=dtype)))
    assert runner.run({"x": np.array([2**31 - 2], dtype)}, Call())["y"] == 2**31 - 1
    with pytest.raises(InvalidArgument, match=r"holds 2147483648, .* 32 bits"):
        runner.run({"x": np.array([1, 2**31], dtype)}, Call())


@pytest.mark.parametrize("shape", [(4,), (-1,), (LARGE,)])
def test_a_run_changes_neither_its_input_nor_an_earlier_answer(tmp_path, shape):
    runner = ir.load(ir.save(tmp_path, ir.add(shape)))
    sent = [np.full(abs(shape[0]), value, np.float32) for value in (1, 5)]
    answers = [runner.run({"x": x}, Call())["y"] for x in sent]
    runner.close()
    assert [set(array) for array in sent + answers] == [{1}, {5}, {2}, {6}]


def test_the_state_of_a_sequence_can_cross_to_another_process(tmp_path):
    runner, state = ir.load(ir.save(tmp_path, ir.horner())), {}
    for expected in (1, 3, 7):
        assert runner.run({"x": np.ones(1, np.float32)}, Call(state=state))["y"] == expected
        state = pickle.loads(pickle.dumps(state))


def test_a_read_only_strided_input_is_read_in_order(tmp_path):
    array = np.frombuffer(np.arange(6, dtype=np.float32).tobytes(), np.float32).reshape(2, 3)
    got = ir.load(ir.save(tmp_path, ir.add())).run({"x": array.T}, Call())["y"]
    assert got.tolist() == (array.T + 1).tolist()


@pytest.mark.parametrize("shape", [(4,), (-1,), (LARGE,)])
@pytest.mark.parametrize("step", [1, 2])
def test_answers_land_in_the_callers_array_which_later_runs_leave_alone(tmp_path, shape, step):
    runner = ir.load(ir.save(tmp_path, ir.add(shape)))
    x = np.ones(abs(shape[0]), np.float32)
    out = np.zeros(len(x) * step, np.float32)[::step]
    assert runner.run({"x": x}, Call(out={"y": out}))["y"] is out
    assert set(runner.run({"x": x * 5}, Call())["y"]) == {6}
    assert set(out) == {2}


@pytest.mark.parametrize("size", [4, LARGE])
def test_two_outputs_of_one_node_each_get_the_answer(tmp_path, size):
    x = op.parameter([size], np.float32, name="x")
    runner = ir.load(ir.save(tmp_path, ir.model(dict.fromkeys("ab", op.negative(x)), [x])))
    calls = [Call(), Call(out={"b": np.zeros(size, np.float32)}), Call(outputs=("b",)), Call()]
    answers = [runner.run({"x": np.full(size, n, np.float32)}, call) for n, call in enumerate(calls, 1)]
    for number, (call, answer) in enumerate(zip(calls, answers, strict=True), 1):
        assert {name: set(y) for name, y in answer.items()} == {
            name: {-number} for name in call.outputs or "ab"
        }


def test_the_callers_array_may_be_the_input_and_is_passed_over_if_it_does_not_fit(tmp_path):
    x = op.parameter([64], np.float32, name="x")
    runner = ir.load(ir.save(tmp_path, ir.model({"y": op.gather(x, np.arange(64)[::-1].copy(), 0)}, [x])))
    both = np.arange(64, dtype=np.float32)
    runner.run({"x": both}, Call(out={"y": both}))
    assert both.tolist() == list(range(63, -1, -1))
    for misfit in (np.zeros(63, np.float32), np.zeros(64, np.int32), np.zeros(64, BF16)):
        assert runner.run({"x": both}, Call(out={"y": misfit}))["y"].tolist() == list(range(64))
        assert not misfit.any()


@pytest.mark.parametrize(("slots", "brief_s"), [(4, 0), (4, 10), (None, 0)])
def test_parallel_runs_get_their_own_answers(tmp_path, monkeypatch, slots, brief_s):
    monkeypatch.setattr(runner_module, "BRIEF_RUN_S", brief_s)
    runner = ir.load(ir.save(tmp_path, ir.add([-1])), budget=4, spec={"slots": slots})

    def is_right(number):
        x = np.full(1 + number % 7, number, np.float32)
        return np.array_equal(runner.run({"x": x}, Call())["y"], x + 1)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(400)))


@pytest.mark.parametrize("device", ["CPU", "AUTO:CPU", "HETERO:CPU", "MULTI:CPU"])
@pytest.mark.parametrize(("budget", "slots"), [(1, None), (2, None), (2, 1)])
def test_inputs_that_do_not_fit_each_other_fail_and_harm_no_later_run(tmp_path, device, budget, slots):
    a, b = (op.parameter([-1], np.float32, name=name) for name in "ab")
    file = ir.save(tmp_path, ir.model({"y": op.add(a, b)}, [a, b]))
    runner = ir.load(file, budget, {"device": device, "slots": slots})
    with pytest.raises(InvalidArgument, match="cannot run on these inputs"):
        runner.run({"a": np.ones(2, np.float32), "b": np.ones(3, np.float32)}, Call())
    assert runner.run({"a": np.ones(1, np.float32), "b": np.ones(1, np.float32)}, Call())["y"] == 2


def pooling(folder):
    """Nines, of which too small a picture leaves nothing to pool."""
    x = op.parameter([1, 1, -1, -1], np.float32, name="x")
    summed = op.convolution(x, np.ones((1, 1, 3, 3), np.float32), [1, 1], [0, 0], [0, 0], [1, 1])
    return ir.save(
        folder, ir.model({"y": op.max_pool(summed, [2, 2], [1, 1], [0, 0], [0, 0], [2, 2]).output(0)}, [x])
    )


def pooled(runner, side):
    try:
        return runner.run({"x": np.ones((1, 1, side, side), np.float32)}, Call())["y"].ravel().tolist()
    except InvalidArgument:
        return "refused"


@pytest.mark.parametrize("device", ["CPU", "AUTO:CPU"])
def test_a_shape_that_fails_deep_in_the_model_spoils_no_later_run(tmp_path, device):
    file = pooling(tmp_path)
    runner = ir.load(file, 1, {"device": device}, cache_dir=str(tmp_path / "cache"))
    file.unlink()
    assert [pooled(runner, side) for side in (6, 3, 6, 3, 3, 6)] == [
        [9] * 4 if ok else "refused" for ok in (1, 0, 1, 0, 0, 1)
    ]


def test_a_shape_that_fails_spoils_no_run_beside_it(tmp_path):
    runner = ir.load(pooling(tmp_path), 1, {"slots": 4})
    sides = [6, 6, 6, 6, 6, 6, 3] * 15
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda side: pooled(runner, side), sides))
    assert answers == [[9] * 4 if side == 6 else "refused" for side in sides]


def test_unnamed_outputs_are_numbered_and_model_info_is_shown_as_text(tmp_path):
    x = op.parameter([1], np.float32, name="x")
    graph = ov.Model([op.negative(x), op.add(x, x)], [x])
    graph.set_rt_info(0.5, ["model_info", "limits", "score"])
    graph.set_rt_info("cat dog", ["model_info", "labels"])
    graph.set_rt_info("private", ["conversion", "path"])
    file = ir.save(tmp_path, graph)
    file.write_text(re.sub(r' (output_)?names="Result_\d+"', "", file.read_text()))  # saving makes names up
    runner = ir.load(file)
    assert runner.run({"x": np.ones(1, np.float32)}, Call()) == {"out_0": -1, "out_1": 2}
    assert runner.description.info == {"labels": "cat dog", "limits": {"score": "0.5"}}


def test_a_model_with_state_remembers_nothing_outside_a_sequence(tmp_path):
    runner = ir.load(ir.save(tmp_path, ir.horner()))
    assert [runner.run({"x": np.ones(1, np.float32)}, Call())["y"] for _ in range(2)] == [1, 1]
    assert runner.traits.mixes_rows


def weighty(size):
    x = op.parameter([1, size], np.float32, name="x")
    weights = np.random.default_rng(0).random((size, size), np.float32)
    return ir.model({"y": op.matmul(x, weights, False, True)}, [x]), weights


def test_precision_is_full_unless_the_settings_give_it_up(tmp_path):
    graph, weights = weighty(64)
    file, x = ir.save(tmp_path, graph), np.random.default_rng(1).random((1, 64), np.float32)
    full = ir.load(file)
    np.testing.assert_allclose(full.run({"x": x}, Call())["y"], x @ weights.T, rtol=1e-5)
    for reduced in (
        ir.load(file, spec={"full_precision": False}),
        ir.load(file, plugin_config={"INFERENCE_PRECISION_HINT": "bf16"}),
    ):
        np.testing.assert_allclose(reduced.run({"x": x}, Call())["y"], x @ weights.T, *reduced.tolerance)
    assert reduced.tolerance > full.tolerance


@pytest.mark.parametrize("cached", [False, True])
def test_overwriting_the_files_of_a_loaded_model_changes_nothing(tmp_path, cached):
    file = ir.save(tmp_path, ir.add([9000], np.arange(9000)))
    for _ in range(2):  # the second load reads the cache
        runner = ir.load(file, cache_dir=str(tmp_path / "cache") if cached else None)
    assert not [
        area.path for area in psutil.Process().memory_maps() if Path(area.path).is_relative_to(tmp_path)
    ]
    file.with_suffix(".bin").write_bytes(b"")
    assert runner.run({"x": np.zeros(9000, np.float32)}, Call())["y"][-1] == 8999


def test_closing_returns_the_memory(tmp_path):
    file = ir.save(tmp_path, weighty(3072)[0])
    closed, sizes = [], []
    for _ in range(5):
        closed.append(runner := ir.load(file))
        runner.run({"x": np.ones((1, 3072), np.float32)}, Call())
        runner.close()
        footprint.allocator.trim()  # the weights may have lain in a gap that earlier tests left in the heap
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[1] < file.with_suffix(".bin").stat().st_size


@pytest.mark.parametrize(
    "device", ["GPU.7", "NPU.7", "TPU", "CUDA", "cuda:0", "HETERO:GPU.7,CPU", "AUTO:GPU.7"]
)
def test_an_absent_device_is_named(tmp_path, device):
    with pytest.raises(ConfigError, match=r"device '.*' is absent.*(CPU|onnxruntime)"):
        ir.load(ir.save(tmp_path, ir.add()), spec={"device": device})


@pytest.mark.parametrize("device", ["cpu", "AUTO", "AUTO:GPU.7,CPU", "HETERO:CPU", "MULTI:CPU"])
def test_devices_that_stand_for_others_run_on_what_is_present(tmp_path, device):
    runner = ir.load(ir.save(tmp_path, ir.add([1], dtype=np.int64)), spec={"device": device})
    assert runner.run({"x": np.ones(1, np.int64)}, Call())["y"] == 2
    assert runner.traits.fixed_work == (device == "cpu")
    with pytest.raises(InvalidArgument, match="32 bits"):
        runner.run({"x": np.array([2**40])}, Call())


def test_a_model_keeps_within_the_core_budget(tmp_path):
    file = ir.save(tmp_path, weighty(256)[0])
    for settings in ({}, {"spec": {"slots": 5}}, {"plugin_config": {"PERFORMANCE_HINT": "THROUGHPUT"}}):
        runner = ir.load(file, budget=1, **settings)
        assert (runner.streams, runner.threads) == (1, 1)
        assert runner.slots == (5 if "spec" in settings else 1)


def test_a_model_that_cannot_be_loaded_says_why(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read 'model\.xml'"):
        ir.load(models.write(tmp_path / "model.xml", "<net"))
    with pytest.raises(ConfigError, match="'x' has type u4"):
        ir.load(ir.save(tmp_path, ir.identity(ov.Type.u4, [2])))
    any_rank = models.write(tmp_path / "any.onnx", models.identity(TensorProto.FLOAT))
    with pytest.raises(ConfigError, match=r"rank of input 'x'.*set its shape"):
        ir.load(any_rank)
    assert ir.load(any_rank, shape="(-1)").run({"x": np.ones(1, np.float32)}, Call())["y"] == 1


TOGETHER = """
import sys, threading
import tensorgate.backends.openvino
import openvino
model = openvino.Core().read_model(sys.argv[1])
[constant] = [op for op in model.get_ops() if op.get_type_name() == "Constant"]
sys.setswitchinterval(1e-6)
started = False
def read():
    while not started:
        pass
    constant.data
for _ in range(4):
    threading.Thread(target=read).start()
started = True
"""


def test_the_first_models_may_load_at_the_same_time(tmp_path):
    """Reading a constant is a load's first use of NumPy through OpenVINO, and two at once would deadlock."""
    file = ir_models.save(tmp_path, ir_models.add())
    assert subprocess.run([sys.executable, "-c", TOGETHER, file], timeout=PATIENCE_S).returncode == 0
