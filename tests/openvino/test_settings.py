import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import openvino as ov
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.config.openvino import OpenVINOOptions
from tensorgate.core.servable import Call
from tensorgate.core.tensors import ANY, Span
from tensorgate.errors import ConfigError
from tests.support import ir_models as ir
from tests.support import models
from tests.support.ovms import ovms


def shapes(runner):
    signature = runner.description.signature()
    return {name: spec.shape for name, spec in (signature.inputs | signature.outputs).items()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"shape": " ( 2, -1 , 100:500 ) "}, (2, ANY, Span(100, 500))),
        ({"shape": {"x": "(4,5)"}}, (4, 5)),
        ({"shape": "()"}, ()),
        ({"batch_size": "8"}, (8, 3)),
        ({"batch_size": "0"}, (0, 3)),
        ({"batch_size": "-1"}, (ANY, 3)),
        ({"batch_size": "1:16"}, (Span(1, 16), 3)),
        ({"batch_size": "8", "layout": "CN"}, (1, 8)),
        ({"batch_size": "8", "layout": "...n"}, (1, 8)),
        ({"batch_size": "auto", "shape": "(2,2)"}, (2, 2)),
    ],
)
def test_shape_and_batch_size_reshape_the_model(tmp_path, options, expected):
    runner = ir.load(ir.save(tmp_path, ir.add((1, 3))), **options)
    assert shapes(runner) == {"x": expected, "y": expected}
    assert not runner.description.adapts_shape


def test_batching_is_judged_on_the_reshaped_graph(tmp_path):
    file = ir.save(tmp_path, ir.add((1, 3)))
    assert ir.load(file).traits.mixes_rows
    assert ir.load(file, batch_size="-1").traits.mixes_rows is None


def test_batch_size_sets_every_input_that_has_a_batch(tmp_path):
    runner = ir.load(ir.save(tmp_path, ir.two_ways(second=())), batch_size="4")
    assert shapes(runner) == {"a": (4, 2), "b": (), "twice": (4, 2), "negated": ()}


def test_layouts_transpose_both_ways_and_shape_is_in_the_clients_layout(tmp_path):
    file = ir.save(tmp_path, ir.add((1, 3, 2, 2), np.reshape([10, 20, 30], (3, 1, 1))))
    runner = ir.load(file, layout={"x": "NHWC:NCHW", "y": "nwhc:nchw"}, shape="(1,4,5,3)")
    x = np.arange(60, dtype=np.float32).reshape(1, 4, 5, 3)
    np.testing.assert_array_equal(runner.run({"x": x}, Call())["y"], np.add(x, [10, 20, 30]).swapaxes(1, 2))
    signature = runner.description.signature()
    assert (signature.inputs["x"].layout, signature.outputs["y"].layout) == ("NHWC", "NWHC")


def test_a_layout_stored_in_the_model_places_the_batch(tmp_path):
    graph = ir.add((3, 1))
    graph.get_parameters()[0].layout = ov.Layout("CN")
    assert shapes(ir.load(ir.save(tmp_path, graph), batch_size="5"))["x"] == (3, 5)


def test_preprocessing_goes_colour_type_mean_scale(tmp_path):
    runner = ir.load(
        ir.save(tmp_path, ir.add((1, 3, 1, 1), 0)),
        layout="NHWC:NCHW",
        color_format="RGB:BGR",
        precision="uint8:FP32",
        mean="[1, 2, 3]",
        scale="(2,4,8)",
    )
    assert str(runner.description.signature().inputs["x"]) == "UINT8 [1, 1, 1, 3]"
    blue_green_red = np.array([[[[83, 22, 0]]]], np.uint8)
    assert runner.run({"x": blue_green_red}, Call())["y"].ravel().tolist() == [-0.5, 5, 10]


def test_one_mean_and_scale_need_no_layout(tmp_path):
    runner = ir.load(ir.save(tmp_path, ir.add([1], 0)), mean="1", scale="4")
    assert runner.run({"x": np.float32([9])}, Call())["y"] == 2


def test_a_colour_format_with_planes_has_an_input_for_each(tmp_path):
    runner = ir.load(
        ir.save(tmp_path, ir.add((1, 3, 2, 2), 0)), layout="NHWC:NCHW", color_format="RGB:NV12_2"
    )
    white = {"x/Y": np.full((1, 2, 2, 1), 235, np.float32), "x/UV": np.full((1, 1, 1, 2), 128, np.float32)}
    np.testing.assert_allclose(runner.run(white, Call())["y"], 255, atol=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": "(1,2)"}, r"shape must be an object .* \['a', 'b'\]"),
        ({"layout": "NC"}, "layout must be an object"),
        ({"shape": {"c": "auto"}}, r"shape names 'c'.* \['a', 'b'\]"),
        ({"layout": {"c": "NC"}}, "layout names 'c'"),
        ({"layout": {"a": "NHWC:NCHW"}}, "cannot apply the layout"),
        ({"layout": {"a": "HW", "b": "HW"}, "batch_size": "2"}, "no input has a dimension N"),
        ({"mean": "1"}, "need a model with one input"),
        ({"plugin_config": {"NUM_STREMS": "1"}}, "'NUM_STREMS'.*NUM_STREAMS"),
        ({"plugin_config": {"NUM_STREAMS": "many"}}, "cannot compile.*many"),
        ({"cpu_extension": "/absent.so"}, "cannot load the CPU extension '/absent.so'"),
    ],
)
def test_a_setting_that_does_not_suit_the_model_is_explained(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        ir.load(ir.save(tmp_path, ir.two_ways()), **options)


MALFORMED = {
    "shape": ["1,2", "(1,,2)", "(-2)", "(5:1)", "(1.5)", "(1,2", "(99999999999)", "(" + "1," * 40 + "1)"],
    "batch_size": ["many", "-2", "1:", "4:2", "(1)"],
    "layout": ["NNHW", "NXHW", "NHWC:", "N:C:H", "N..", "...N..."],
    "mean": ["a", "[]", "[1,]", "nan", "1,2"],
    "scale": ["0", "[1,0,1]", "inf"],
    "color_format": ["RGB", "RGB:CMYK"],
    "precision": ["fp32", "uint8:float"],
}


@pytest.mark.parametrize(("key", "value"), [(key, value) for key in MALFORMED for value in MALFORMED[key]])
def test_a_malformed_value_is_refused_without_a_model(key, value):
    with pytest.raises(ConfigError, match=f"^{key} .* is malformed; expected"):
        OpenVINOOptions(**{key: value}).check()


@given(
    st.lists(
        st.integers(0, 999) | st.just(ANY) | st.builds(Span, st.integers(0, 9), st.integers(10, 99)),
        max_size=8,
    )
)
def test_a_shape_reads_back_as_it_is_written(dims):
    assert OpenVINOOptions(shape=f"({', '.join(map(str, dims))})").shapes() == {None: tuple(dims)}


@pytest.fixture
def compiled(monkeypatch):
    """Each model that OpenVINO has compiled so far."""
    made, compile_model = [], ov.Core.compile_model

    def recording(*arguments):
        made.append(compile_model(*arguments))
        return made[-1]

    monkeypatch.setattr(ov.Core, "compile_model", recording)
    return made


def test_plugin_config_takes_old_names_and_reaches_the_device(tmp_path, compiled):
    file = ir.save(tmp_path, ir.add())
    given = {
        "CPU_THROUGHPUT_STREAMS": "1",
        "CPU_THREADS_NUM": "1",
        "PERF_COUNT": "true",
        "ENABLE_MMAP": "false",
    }
    runner = ir.load(file, plugin_config=given)
    assert (runner.slots, runner.threads, compiled[-1].get_property("PERF_COUNT")) == (1, 1, "YES")
    runner = ir.load(file, plugin_config={"CPU_THROUGHPUT_STREAMS": "CPU_THROUGHPUT_AUTO"})
    assert compiled[-1].get_property("PERFORMANCE_HINT") == "THROUGHPUT"


def test_the_compiled_model_cache_is_used_and_never_serves_other_weights_or_settings(tmp_path, compiled):
    def answer(amount, **options):
        runner = ir.load(ir.save(tmp_path, ir.add([1], amount)), cache_dir=str(tmp_path / "cache"), **options)
        cached = compiled[-1].get_property("LOADED_FROM_CACHE")
        return runner.run({"x": np.zeros(1, np.float32)}, Call())["y"].item(), cached

    assert [answer(1), answer(1), answer(2), answer(2, mean="5")] == [
        (1, False),
        (1, True),
        (2, False),
        (-3, False),
    ]


@pytest.mark.parametrize("allowed", [False, True])
def test_auto_shapes_are_cached_only_when_allowed(tmp_path, allowed):
    ir.load(
        ir.save(tmp_path, ir.add([1])), shape="auto", cache_dir=str(tmp_path / "cache"), allow_cache=allowed
    )
    assert any(tmp_path.glob("cache/*")) == allowed


def test_the_low_latency_transformation_gives_a_recurrent_layer_a_memory(tmp_path):
    random = np.random.default_rng(0)
    weights = {name: random.random((1, 8, 2), np.float32) for name in "WR"}
    node = onnx.helper.make_node("LSTM", ["x", "W", "R"], ["y"], hidden_size=2)
    ports = {"x": (models.FLOAT, [3, 1, 2])}, {"y": (models.FLOAT, [3, 1, 1, 2])}
    file = models.write(tmp_path / "model.onnx", models.onnx_model([node], *ports, weights))
    x = random.random((3, 1, 2), np.float32)
    at_once = ir.load(file).run({"x": x}, Call())["y"]
    runner, call = ir.load(file, shape="(1,1,2)", low_latency_transformation=True), Call(state={})
    in_steps = [runner.run({"x": step[None]}, call)["y"][0] for step in x]
    np.testing.assert_allclose(in_steps, at_once, rtol=1e-5)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.system
def test_a_cpu_extension_adds_an_operator(tmp_path):
    wheel, library = Path(ov.__file__).parent, tmp_path / "triple.so"
    sources = [Path(__file__).with_name("triple.cpp"), *wheel.glob("libs/libopenvino.so*")]
    flags = ["-std=c++17", "-shared", "-fPIC", "-DIMPLEMENT_OPENVINO_EXTENSION_API", f"-I{wheel}/include"]
    subprocess.run(["g++", *flags, *sources, "-o", library], check=True)
    port, node = (models.FLOAT, [2]), onnx.helper.make_node("Triple", ["x"], ["y"])
    file = models.write(tmp_path / "model.onnx", models.onnx_model([node], {"x": port}, {"y": port}))
    flags = ("--model_name", "m", "--model_path", file, "--cpu_extension", library.name)
    with ovms(*flags, cwd=tmp_path) as server:
        assert server.http.post("/v1/models/m:predict", json={"inputs": [1, 2]}).json() == {"outputs": [3, 6]}
    with pytest.raises(ConfigError, match="Triple"):
        ir.load(file)


def mapped(folder, text):
    models.write(folder / "mapping_config.json", text)
    return models.write(folder / "model.onnx", models.add(shape=(1, 2)))


@pytest.fixture(params=["openvino", "onnxruntime"])
def on_runtime(request):
    return {"runtime": request.param}


MAPPING = {"inputs": {"x": "größe"}, "outputs": {"y": "x"}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_mapped_names_replace_the_models_own(tmp_path, on_runtime, encoding):
    runner = ir.load(
        mapped(tmp_path, json.dumps(MAPPING, ensure_ascii=False).encode(encoding)), spec=on_runtime
    )
    assert list(shapes(runner)) == ["größe", "x"]
    for call in (Call(), Call(outputs=("x",), out={"x": np.empty((1, 2), np.float32)})):
        assert runner.run({"größe": np.float32([[1, 2]])}, call)["x"].tolist() == [[2, 3]]


def test_settings_go_by_the_mapped_names(tmp_path):
    file = mapped(tmp_path, json.dumps(MAPPING))
    runner = ir.load(file, shape={"größe": "(3,2)"}, layout={"x": "CN:NC"})
    assert shapes(runner) == {"größe": (3, 2), "x": (2, 3)}
    with pytest.raises(ConfigError, match=r"shape names 'x'.*größe"):
        ir.load(file, shape={"x": "(3,2)"})


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        '{"Inputs": {"x": "a"}}',
        '{"inputs": {"x": 1}}',
        '{"inputs": {"z": "a"}}',
        '{"outputs": {"x": "a"}}',
        b'{"inputs": {"x": "\xe9"}}',
        "",
    ],
)
def test_a_mapping_that_cannot_apply_fails_the_load(tmp_path, on_runtime, text):
    with pytest.raises(ConfigError, match=r"mapping_config\.json"):
        ir.load(mapped(tmp_path, text), spec=on_runtime)


@pytest.mark.parametrize("make", [Path.mkdir, lambda path: path.symlink_to("absent")])
def test_a_mapping_that_cannot_be_read_fails_the_load(tmp_path, on_runtime, make):
    make(tmp_path / "mapping_config.json")
    with pytest.raises(ConfigError, match=r"mapping_config\.json.* cannot be read"):
        ir.load(models.write(tmp_path / "model.onnx", models.add()), spec=on_runtime)


def test_a_mapping_may_not_give_two_tensors_one_name(tmp_path):
    models.write(tmp_path / "mapping_config.json", '{"inputs": {"a": "b"}}')
    with pytest.raises(ConfigError, match="'a' and 'b' both named 'b'"):
        ir.load(ir.save(tmp_path, ir.two_ways()))
