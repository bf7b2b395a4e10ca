import numpy as np
import pytest

from tensorgate.backends import registry
from tensorgate.backends.python import load_function
from tensorgate.config.specs import ModelSpec
from tensorgate.core.scheduling.settings import Batching
from tensorgate.core.servable import Call
from tensorgate.errors import ConfigError, Internal, InvalidArgument
from tests.support.handlers import handler, ints, text
from tests.support.models import write


@pytest.fixture
def runner(tmp_path):
    made = []

    def make(body, **settings):
        made.append(load_function(handler(tmp_path / "model.py", body), ModelSpec(name="m", **settings)))
        return made[-1]

    yield make
    for loaded in made:
        loaded.close()


@pytest.mark.parametrize(
    ("hint", "shown", "sent", "seen"),
    [
        ("Floats", "FP32 [...]", np.ones((2, 1), np.float32), "ndarray"),
        ("Annotated[NDArray[np.uint8], (-1, 3)]", "UINT8 [-1, 3]", np.ones((2, 3), np.uint8), "ndarray"),
        ("Annotated[NDArray[np.int64], ('n', range(1, 9))]", "INT64 [-1, 1:8]", ints([1]), "ndarray"),
        ("np.ndarray[tuple[int, Literal[1]], np.dtype[np.int64]]", "INT64 [-1, 1]", ints([1]), "ndarray"),
        ("NDArray[np.str_]", "BYTES [...]", text("é\0", ""), "ndarray"),
        ("NDArray[np.bytes_]", "BYTES [...]", text("a\0"), "ndarray"),
        ("int", "INT64 [1]", ints(2**62 + 1), "int"),
        ("'float'", "FP64 [1]", np.array([0.1]), "float"),
        ("bool", "BOOL [1]", np.array([True]), "bool"),
        ("np.float16", "FP16 [1]", np.array([2], np.float16), "float16"),
        ("str", "BYTES [1]", text("é\0"), "str"),
        ("bytes", "BYTES [1]", np.array([b"\xff\0"], object), "bytes"),
        ("Literal['a', 'b']", "BYTES [1]", text("b"), "str"),
        ("list[str]", "BYTES [-1]", text(), "list"),
        ("list[list[int]]", "INT64 [-1, -1]", ints([1, 2], [3, 4]), "list"),
    ],
)
def test_each_annotation_gives_its_metadata_and_keeps_values_exact(runner, hint, shown, sent, seen):
    model = runner(f"def f(x: {hint}) -> tuple[{hint}, str]: return x, type(x).__name__")
    signature = model.description.signature()
    assert str(signature.inputs["x"]) == str(signature.outputs["output_0"]) == shown
    outputs = model.run({"x": sent}, Call())
    np.testing.assert_array_equal(outputs["output_0"], sent, strict=True)
    assert outputs["output_1"].tolist() == [seen.encode()]


@pytest.mark.parametrize(
    "body",
    [
        "class R(NamedTuple): a: int; b: int\ndef f(x: int) -> R: return R(x, -x)",
        "class R(NamedTuple): a: int; b: int\ndef f(x: int) -> R: return x, -x",
        "class R(TypedDict): a: int; b: int\ndef f(x: int) -> R: return dict(b=-x, a=x)",
        "@dataclasses.dataclass\nclass R: a: int; b: int\ndef f(x: int) -> R: return R(x, -x)",
        "def f(x: int) -> dict[str, int]: return {'a': x, 'b': -x}",
        "def f(x: int) -> dict[Literal['a', 'b'], int]: return dict(a=x, b=-x)",
        "class M:\n    def __call__(self, x: int) -> dict[str, int]:\n        return {'a': x, 'b': -x}",
        "def other(): ...\ndef predict(x: int) -> dict[str, int]: return {'a': x, 'b': -x}",
    ],
)
def test_results_name_their_outputs(runner, body):
    outputs = runner(body).run({"x": ints(3)}, Call())
    assert {name: array.tolist() for name, array in outputs.items()} == {"a": [3], "b": [-3]}


def test_a_reused_buffer_does_not_change_an_earlier_answer(runner):
    model = runner("out = np.zeros(1, int)\ndef f(x: int) -> NDArray[np.int64]: out[0] = x; return out")
    first, second = (model.run({"x": ints(x)}, Call())["output"] for x in (1, 2))
    assert (first[0], second[0]) == (1, 2)


def test_a_function_cannot_write_to_its_callers_array(runner):
    with pytest.raises(Internal, match="read-only"):
        runner("def f(x: NDArray[np.int64]) -> int: x += 1").run({"x": ints(1)}, Call())


@pytest.mark.parametrize(
    ("hint", "result", "message"),
    [
        ("int", "1.5", "holds FP64"),
        ("int", "None", "holds None"),
        ("NDArray[np.uint8]", "[256]", "out of range"),
        ("Floats", "[1e300]", "out of range"),
        ("Floats", "['1']", "holds"),
        ("str", "1", "holds 1"),
        ("Annotated[Floats, (2,)]", "[1, 2, 3]", r"has shape \[3\]"),
        ("dict[Literal['a'], int]", "{'b': 1}", r"the keys \['b'\]"),
    ],
)
def test_a_result_that_breaks_its_annotation_is_never_sent(runner, hint, result, message):
    with pytest.raises(Internal, match=message):
        runner(f"def f() -> {hint}: return {result}").run({}, Call())


@pytest.mark.parametrize(("sent", "message"), [(b"\xff", "not UTF-8"), (b"c", r"one of \['a', 'b'\]")])
def test_bad_text_is_the_clients_mistake(runner, sent, message):
    with pytest.raises(InvalidArgument, match=message):
        runner("def f(x: Literal['a', 'b']) -> str: return x").run({"x": np.array([sent], object)}, Call())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def f(x) -> int: ...", "parameter 'x': it has no annotation"),
        ("def f(x: threading.Thread) -> int: ...", "parameter 'x': Thread does not say what to expect"),
        ("def f(x: NDArray[np.floating]) -> int: ...", r"parameter 'x'.*NDArray\[np.float32\]"),
        ("def f(x: 'Missing') -> int: ...", "NameError.*Missing"),
        ("def f(x: Annotated[Floats, (-2,)]) -> int: ...", "-2 is not a dimension"),
        ("def f(x: int = 'a') -> int: ...", "its default is not INT64"),
        ("def f(*x: int) -> int: ...", "passed by name"),
        ("async def f(x: int) -> int: yield x", "AsyncIterator"),
        ("def f(x: int) -> int: yield x", "Iterator"),
        ("def f(): ...\ndef g(): ...", r"defines \['f', 'g'\]; name the one to serve `predict`"),
        ("", "defines no function"),
        ("class M:\n  def __init__(self): sys.exit(4)\n  def predict(self): ...", "line 10: SystemExit: 4"),
        ("SLOTS = 0\ndef f() -> int: ...", "takes 1 to 32"),
    ],
)
def test_a_file_that_cannot_be_served_says_why(runner, body, message):
    with pytest.raises(ConfigError, match=message):
        runner(body)


def test_a_single_value_cannot_be_batched(runner):
    with pytest.raises(ConfigError, match=r"'k' is INT64 \[1\]"):
        runner("def f(x: Floats, k: int) -> Floats: ...", batching=Batching())


def test_code_from_a_bucket_is_never_run(tmp_path):
    file = write(tmp_path / "model.py", "raise SystemExit")
    with pytest.raises(ConfigError, match="is never run"):
        registry.load_runner(file, ModelSpec(name="m", location="s3://bucket/m"), 1)
