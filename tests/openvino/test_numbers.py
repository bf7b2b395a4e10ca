"""On OpenVINO a number is right, or the call is refused. ONNX Runtime and NumPy say what is right."""

import numpy as np
import onnx
import openvino as ov
import openvino.opset15 as op
import pytest
from onnx import helper

from tensorgate.backends import registry
from tensorgate.config.specs import ModelSpec
from tensorgate.core.servable import Call
from tensorgate.errors import ConfigError, InvalidArgument, TooLarge
from tests.analysis.graphs import Builder, on_onnxruntime
from tests.support import ir_models as ir
from tests.support.ovms import ovms, write_config
from tests.support.server import infer

ROWS = 6
EDGES = [0, 7, 127, 255, 4097, 46341, 10**5, 2**23, 2**24, 2**24 + 2, 10**9, 2**31 - 2, 2**31, 2**32, 2**53]
TABLE = np.arange(1, 9, dtype=np.float32)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def saved(folder, build, dtype, shape=("n",)):
    """An ONNX model of the inputs a and b."""
    g = Builder()
    model = g.model(build(g, "a", "b"))
    del model.graph.input[:]
    model.graph.input.extend(helper.make_tensor_value_info(name, code(dtype), shape) for name in "ab")
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def answer(runner, **inputs):
    taken = runner.description.signature().inputs
    (result,) = runner.run(
        {name: np.asarray(inputs[name], taken[name].dtype) for name in taken}, Call()
    ).values()
    return result


def extreme(random, dtype):
    """Numbers that lie close to each other, and to one edge of some type."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edge = int(random.choice([each for each in EDGES if each <= high])) * (1 if random.random() < 0.7 else -1)
    return np.array([min(max(edge + int(step), low), high) for step in random.integers(-3, 4, ROWS)], dtype)


def compare(file, dtype, random, rounds, **settings):
    """Returns how many of the calls were answered."""
    expect, runner, answered = on_onnxruntime(file), ir.load(file, 1, **settings), 0
    calls = [{name: random.integers(1, 4, ROWS).astype(dtype) for name in "ab"}]
    calls += [{name: extreme(random, dtype) for name in "ab"} for _ in range(rounds)]
    for inputs in calls:
        try:
            got = answer(runner, **inputs)
        except InvalidArgument:
            continue
        answered += 1
        np.testing.assert_array_equal(got, expect(inputs)[0], str(inputs), strict=True)
    return answered


def whole(g, x, dtype=np.int64):
    return g.Cast(x, to=code(dtype))


def square(g, x):
    return g.Reshape(x, [2, -1])


def in_a_loop(g, a, b):
    body = onnx.parser.parse_graph(
        "body (int64 i, bool c, int64[n] x) => (bool d, int64[n] y) { d = Identity(c) y = Mul(x, b) }"
    )
    return g.Loop(2, True, a, body=body)


def in_a_branch(g, a, b):
    then, other = (
        onnx.parser.parse_graph(f"g () => (int64[n] y{f}) {{ y{f} = {f}(a, b) }}") for f in ("Mul", "Div")
    )
    return g.If(g.Greater(g.Gather(g.Sign(a), 0), 0), then_branch=then, else_branch=other)


BINARY = ["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "BitwiseXor"]
ON_ANY_INTEGERS = {
    name: lambda g, a, b, name=name: getattr(g, name)(a, b) for name in (*BINARY, "Equal", "Less")
} | {
    "fmod": lambda g, a, b: g.Mod(a, b, fmod=1),
    "not": lambda g, a, b: g.BitwiseNot(a),
    "to int8": lambda g, a, b: whole(g, a, np.int8),
    "to uint64": lambda g, a, b: whole(g, a, np.uint64),
    "to bool": lambda g, a, b: whole(g, a, bool),
    "to double": lambda g, a, b: whole(g, a, np.float64),
    "through floats": lambda g, a, b: whole(g, g.Mul(whole(g, a, np.float32), 2.5)),
}
ON_INT64 = {
    **{
        name: lambda g, a, b, name=name: getattr(g, name)(square(g, a), [1])
        for name in (
            "ReduceSum",
            "ReduceMean",
            "ReduceProd",
            "ReduceMax",
            "ReduceMin",
            "ReduceL1",
            "ReduceL2",
        )
    },
    "product of columns": lambda g, a, b: g.ReduceProd(square(g, a), [0]),
    "power": lambda g, a, b: g.Pow(a, 3),
    "running sum": lambda g, a, b: g.CumSum(a, 0),
    "matrix product": lambda g, a, b: g.MatMul(square(g, a), g.Transpose(square(g, b))),
    "einsum": lambda g, a, b: g.Einsum(a, b, equation="i,i->"),
    "where": lambda g, a, b: g.Where(g.Less(a, 5), a, b),
    "clip": lambda g, a, b: g.Clip(a, 1),
    "pad": lambda g, a, b: g.Pad(a, [1, 0], 5),
    "greatest": lambda g, a, b: g.ArgMax(a),
    "sorted": lambda g, a, b: g.TopK(a, [3], outputs=2)[0],
    "places of the greatest": lambda g, a, b: g.TopK(a, [3], outputs=2)[1],
    "places of the least": lambda g, a, b: g.TopK(square(g, a), [2], largest=0, outputs=2)[1],
    "constant quotient": lambda g, a, b: g.Add(a, g.Div(-7, 2)),
    "negative": lambda g, a, b: g.Neg(g.Abs(a)),
    "scattered sum": lambda g, a, b: g.ScatterElements(a, [0, 0, 1, 2, 3, 4], b, reduction="add"),
    "table of wide numbers": lambda g, a, b: g.Gather([0, 1, 2, 3, 2**31, 2**40, -(2**33), 5], g.Mod(a, 8)),
    "from the shape": lambda g, a, b: g.Add(a, g.Mul(g.Shape(a), 300_000_001)),
    "difference compared": lambda g, a, b: g.Greater(g.Sub(a, b), 0),
    "in a loop": in_a_loop,
    "in a branch": in_a_branch,
}


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_each_operator_is_right_or_refuses(tmp_path, dtype):
    for seed, (name, build) in enumerate((ON_ANY_INTEGERS | (ON_INT64 if dtype == "int64" else {})).items()):
        file = saved(tmp_path, build, dtype)
        if name == "not" and dtype in ("uint32", "uint64"):
            with pytest.raises(ConfigError, match="upper bits"):
                ir.load(file)
        else:
            assert compare(file, dtype, np.random.default_rng(seed), 60), name


def chain(random, dtype):
    def build(g, *tensors):
        tensors = list(tensors)
        for _ in range(random.integers(2, 5)):
            other = (
                random.choice(tensors) if random.random() < 0.5 else dtype(random.choice([3, 7, 2**24 + 1]))
            )
            last, kind = tensors[-1], random.choice([*BINARY, "where", "compare", "mean", "halve"])
            if kind == "where":
                tensors.append(g.Where(g.Less(last, other), last, other))
            elif kind == "compare":
                tensors.append(whole(g, g.GreaterOrEqual(last, other), dtype))
            elif kind == "mean":
                tensors.append(g.ReduceMean(last, [0]))
            elif kind == "halve":
                tensors.append(whole(g, g.Mul(whole(g, last, np.float32), 0.5), dtype))
            else:
                tensors.append(getattr(g, kind)(last, other))
        return tensors[-1]

    return build


@pytest.mark.parametrize("full_precision", [True, False])
def test_random_chains_are_right_or_refuse(tmp_path, full_precision):
    """The CPU plugin fuses such chains, and computes all of one in floats if any part needs them."""
    answered = 0
    for seed in range(20):
        random = np.random.default_rng([seed, full_precision])
        dtype = (np.int32, np.int64)[seed % 2]
        file = saved(tmp_path, chain(random, dtype), dtype, [ROWS] if seed % 3 else ["n"])
        try:
            answered += compare(file, dtype, random, 40, spec={"full_precision": full_precision})
        except ConfigError as error:
            assert "has a constant outside" in str(error)  # noqa: PT017
    assert answered > 100


def index(shape, dtype=np.int64, name="i"):
    return op.parameter(shape, dtype, name=name)


def bag(i):
    return op.embedding_bag_offsets(TABLE[:, None], op.constant(np.arange(4)), i)


def boxes(i):
    return op.roi_align(np.ones((2, 1, 4, 4), np.float32), np.float32([[0, 0, 2, 2]]), i, 1, 1, 1, 1.0, "avg")


def pooled(i):
    rois = op.concat([op.convert(i, "f32"), op.constant(np.float32([[0, 0, 2, 2]]))], 1)
    return op.roi_pooling(op.constant(np.ones((2, 1, 4, 4), np.float32)), rois, [1, 1], 1.0)


NINE = np.float32([9])
# The operator, an index that it takes, its answer to that, and indices that it must refuse.
INDEXED = {
    "gather": (lambda i: op.gather(TABLE, i, 0), [-1, 7], [8, 8], [[0, 8], [-9, 0]]),
    "computed": (lambda i: op.gather(TABLE, op.add(i, np.int64(2)), 0), [5], [8], [[6], [-11]]),
    "elements": (lambda i: op.gather_elements(TABLE, i, 0), [-8], [1], [[8], [2**29]]),
    "n-d": (lambda i: op.gather_nd(TABLE, i), [[7]], [8], [[[8]], [[263]], [[2**29]]]),
    "2-d": (
        lambda i: op.gather_nd(TABLE.reshape(2, 4), i),
        [[1, 3]],
        [8],
        [[[2, 0]], [[0, 4]], [[2**29, 0]]],
    ),
    "free table": (
        lambda i: op.gather_elements(op.convert(i, "f32"), i, 0),
        [1, 0],
        [0, 1],
        [[2, 0], [2**29, 0]],
    ),
    "scatter": (lambda i: op.scatter_update(TABLE[:2], i, NINE, 0), [1], [1, 9], [[2], [-(2**29)]]),
    "scatter elements": (
        lambda i: op.scatter_elements_update(TABLE[:2], i, NINE, 0),
        [-1],
        [1, 9],
        [[2**29]],
    ),
    "scatter n-d": (lambda i: op.scatter_nd_update(TABLE[:2], i, NINE), [[0]], [9, 2], [[[2]], [[2**29]]]),
    "bag": (lambda i: op.embedding_bag_packed(TABLE[:, None], i), [[0, 7]], [[9]], [[[0, 8]], [[-1, 0]]]),
    "offsets": (bag, [0, 3], [[6], [4]], [[0, 5], [3, 1], [-1, 0]]),
    "segments": (
        lambda i: op.embedding_segments_sum(TABLE[:, None], np.array([3]), i, np.int64(1)),
        [0],
        [[4]],
        [[1]],
    ),
    "boxes": (boxes, [1], [[[[1]]]], [[2], [-5], [2**20]]),
    "pooled boxes": (pooled, [[1]], [[[[1]]]], [[[2]], [[-5]]]),
    "reversal": (lambda i: op.reverse_sequence(TABLE[None, :3], i, 0, 1), [2], [[2, 1, 3]], [[4], [-1]]),
}


@pytest.mark.parametrize("full_precision", [True, False])
@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_is_refused(tmp_path, name, full_precision):
    build, good, expected, bad = INDEXED[name]
    i = index([-1, *np.shape(good)[1:]])
    runner = ir.load(ir.save(tmp_path, ir.model({"y": build(i)}, [i])), 1, {"full_precision": full_precision})
    assert "an index is out of range" in runner.description.notes["guarding"]
    assert list(runner.description.signature().outputs) == ["y"]
    for indices in bad:
        with pytest.raises(InvalidArgument, match=r"takes indices from|out of range|offsets that decrease"):
            answer(runner, i=indices)
        assert answer(runner, i=good).tolist() == expected


def test_no_rows_raise_no_flag_even_after_a_refusal(tmp_path):
    runner = ir.load(saved(tmp_path, lambda g, a, b: g.Gather(TABLE, g.Mul(a, b)), np.int64), 1)
    with pytest.raises(InvalidArgument, match="out of range"):
        answer(runner, a=[3], b=[3])
    assert answer(runner, a=[], b=[]).size == 0


def test_an_ir_divides_as_its_attribute_says(tmp_path):
    a, b = index([-1], name="a"), index([-1], name="b")
    runner = ir.load(ir.save(tmp_path, ir.model({"y": op.divide(a, b)}, [a, b])), 1)
    assert answer(runner, a=[7, -8, -7], b=[2, 2, -2]).tolist() == [3, -4, 3]
    for a, b in ((-7, 2), (1, -2)):
        with pytest.raises(InvalidArgument, match="negative quotient"):
            answer(runner, a=[a], b=[b])
    with pytest.raises(InvalidArgument, match="divides by zero"):
        answer(runner, a=[1], b=[0])


def test_fp64_is_refused_at_load_unless_it_is_only_converted(tmp_path):
    with pytest.raises(ConfigError, match=r"FP64 of Add .* in FP32; export the model"):
        ir.load(ir.save(tmp_path, ir.add(dtype=np.float64)))
    assert answer(ir.load(ir.save(tmp_path, ir.identity(ov.Type.f64, [1]))), x=[1e300]) == 1e300
    converting = ir.load(ir.save(tmp_path, ir.add([1])), precision="fp64:fp32")
    assert answer(converting, x=[0.5]) == 1.5
    with pytest.raises(InvalidArgument, match="as FP32"):
        answer(converting, x=[1e300])


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_result_that_no_memory_holds_is_too_large(tmp_path, runtime):
    file = saved(tmp_path, lambda g, a, b: g.Expand(1.0, g.Reshape(a, [2])), np.int64)
    with pytest.raises(TooLarge):
        answer(ir.load(file, 1, {"runtime": runtime}), a=[2**23, 2**23], b=[0])


def as_ovms(file):
    return registry.load_runner(file, ModelSpec(name="m", ovms=True, runtime="openvino"), 1)


@pytest.mark.parametrize(
    ("build", "dtype", "a", "b", "expected"),
    [
        (ON_ANY_INTEGERS["Mul"], np.int64, 10**5, 10**5, 10**10),
        (ON_ANY_INTEGERS["Div"], np.int32, 2000000001, 7, 285714285),
        (ON_ANY_INTEGERS["Mod"], np.int32, 2000000001, 7, 6),
        (ON_ANY_INTEGERS["Add"], np.float64, 1e300, 1, 1e300),
        (lambda g, a, b: g.Gather(g.Pad(a, [1, 0], g.Gather(b, 0)), [0]), np.float32, 1, 5, 5),
        (lambda g, a, b: g.Add(a, 2**40), np.int64, 1, 0, 2**40 + 1),
        (lambda g, a, b: g.Gather(TABLE, g.Mod(a, 8)), np.int64, 2**40 + 3, 0, 4),
    ],
)
def test_where_openvino_is_only_the_default_such_a_model_moves(tmp_path, build, dtype, a, b, expected):
    runner = as_ovms(saved(tmp_path, build, dtype))
    assert answer(runner, a=[a], b=[b]) == expected
    assert runner.description.notes["runtime"].startswith("onnxruntime, because")


def test_a_model_of_token_ids_stays(tmp_path):
    def embed(g, ids, mask):
        positions = g.Sub(g.CumSum(mask, 0), 1)
        return g.Add(g.Gather(TABLE, ids), g.Gather(TABLE, positions))

    runner = as_ovms(saved(tmp_path, embed, np.int64))
    assert runner.description.platform == "OpenVINO"
    assert answer(runner, a=[7, 0], b=[1, 1]).tolist() == [9, 3]
    with pytest.raises(InvalidArgument, match=r"input 'a' holds 8, but Gather .* takes indices from -8 to 7"):
        answer(runner, a=[8], b=[1])


@pytest.mark.system
def test_clients_of_ovms_get_a_right_answer_or_a_400(tmp_path):
    builders = {
        "product": ON_ANY_INTEGERS["Mul"],
        "table": lambda g, a, b: g.GatherND(TABLE, g.Unsqueeze(a, [1])),
    }
    for name, build in builders.items():
        (tmp_path / name / "1").mkdir(parents=True)
        saved(tmp_path / name / "1", build, np.int64)
    entries = [{"name": name, "base_path": name} for name in builders]
    tied = {"name": "tied", "base_path": "product", "shape": "auto"}
    with ovms("--config_path", write_config(tmp_path / "config.json", *entries, tied)) as server:

        def post(name, value):
            ports = server.http.get(f"/v2/models/{name}").json()["inputs"]
            inputs = [port | {"shape": [1], "data": [value]} for port in ports]
            return server.http.post(f"/v2/models/{name}/infer", json={"inputs": inputs})

        with server.client("grpc-port") as client:
            assert infer(client, "product", {"a": [10**5], "b": [10**5]}).as_numpy("t0_0") == 10**10
        for name, value, reason in (("tied", 10**5, "too large"), ("table", 2**29, "from -8 to 7")):
            assert (refusal := post(name, value)).status_code == 400
            assert reason in refusal.text
            assert post(name, 3).status_code == 200
        assert server.wait_for("'product' runs on ONNX Runtime, because")
