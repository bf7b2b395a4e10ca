"""The graphs that OVMS's task flags write, read back as the specs that they amount to."""

import msgspec
import pytest

from tensorgate.cli.ovms import flags, generative
from tensorgate.cli.ovms.settings import source_of
from tensorgate.config.generative import TextOptions
from tensorgate.config.graphs import graph_spec
from tensorgate.config.specs import ModelSpec
from tensorgate.errors import ConfigError
from tensorgate.graphs.ovms_generative import translate
from tensorgate.repository.sources import open_source
from tensorgate.repository.stores import Stores


def configured(folder, *arguments):
    generative.prepare(flags.parse(["--configure", "--model_path", str(folder), *arguments]))
    return translate(graph_spec("m", folder, ModelSpec(name=""))[0])


def test_the_flags_of_text_generation_reach_its_spec(tmp_path):
    spec = configured(
        tmp_path,
        *("--task=text_generation", "--cache_size=2", "--dynamic_split_fuse=False", "--pipeline_type=LM_CB"),
        *("--kv_cache_precision=u8", "--target_device=GPU", "--plugin_config", '{"A": "\\"é"}'),
        *("--tool_parser", 'a"\n}'),
    )
    options = msgspec.convert(spec.options, TextOptions)
    scheduling = options.scheduling
    assert (scheduling.cache_size, scheduling.dynamic_split_fuse) == (2, False)
    assert scheduling.enable_prefix_caching
    assert (spec.device, options.tool_parser) == ("GPU", 'a"\n}')
    assert spec.openvino.plugin_config == {"A": '"é', "KV_CACHE_PRECISION": "u8"}


def test_the_task_is_recognised_when_it_is_not_given(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "whisper"}')
    assert configured(tmp_path).task == "speech2text"
    assert configured(tmp_path, "--task=rerank", "--max_allowed_chunks=5").options["max_allowed_chunks"] == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "cannot tell the task"),
        ("--task=rerank --pooling=CLS", "--pooling does not apply to the task rerank"),
    ],
)
def test_flags_that_make_no_graph_write_none(tmp_path, arguments, message):
    with pytest.raises(ConfigError, match=message):
        configured(tmp_path, *arguments.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("task", [[], ["--task=embeddings"]])
@pytest.mark.parametrize(
    ("given", "expected"), [([], (False, 4096)), (["--full_precision", "--max_queue=7"], (True, 7))]
)
def test_the_model_of_a_graph_follows_the_flags_for_all_models(tmp_path, task, given, expected):
    configured(tmp_path, "--task=embeddings")
    parsed = flags.parse(["--port=9", "--model_name=m", f"--model_path={tmp_path}", *task, *given])
    [spec] = map(translate, source_of(parsed, generative.prepare(parsed)).specs())
    assert (spec.full_precision, spec.queue.requests) == expected


@pytest.mark.parametrize(("own", "device"), [([], "NPU"), (["--target_device=GPU"], "GPU")])
def test_a_graph_that_names_no_device_takes_that_of_serve(tmp_path, own, device):
    configured(tmp_path, "--task=embeddings", *own)
    [graph] = open_source(str(tmp_path), Stores(), ModelSpec(name="", device="NPU")).specs()
    assert translate(graph).device == device
