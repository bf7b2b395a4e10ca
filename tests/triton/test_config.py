import logging
from functools import partial

import numpy as np
import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from tritonclient.grpc import model_config_pb2

from tensorgate.config import triton
from tensorgate.config.files import MAX_PBTXT_BYTES
from tensorgate.config.specs import ModelSpec, VersionPolicy
from tensorgate.core.protos import schema
from tensorgate.core.scheduling.settings import Batching
from tensorgate.errors import ConfigError, NotFound
from tensorgate.repository.disk import Disk
from tensorgate.repository.sources import FileSource
from tests.support import models
from tests.support.repositories import parameters
from tests.support.server import infer, serve

SPEC = ModelSpec(name="classifier")

FULL = """\
# Exported for the café's cameras
name: "classifier"
platform: "onnxruntime_onnx"
max_batch_size : 16
input [
  {
    name: "pixels"
    data_type: TYPE_FP32
    format: FORMAT_NCHW
    dims: [ 3, -1, -1 ]
  }
]
output [ { name: "scores", data_type: TYPE_FP32, dims: 3, label_filename: "labels.txt" } ]
version_policy: { latest: { num_versions: 2 } }
instance_group [ { count: 2 kind: KIND_CPU }, { count: 4 kind: KIND_GPU gpus: [ 0, 1 ] } ]
dynamic_batching {
  preferred_batch_size: [ 4, 8 ]
  max_queue_delay_microseconds: 500
  default_queue_policy { max_queue_size: 64 }
}
optimization { graph { level: 1 } execution_accelerators {
  gpu_execution_accelerator: [ { name: "tensorrt" parameters { key: "precision_mode" value: "FP16" } } ]
} }
model_warmup [ { name: "zeros" batch_size: 1
  inputs { key: "pixels" value { data_type: TYPE_FP32 dims: [ 3, 8, 8 ] zero_data: true } } } ]
parameters { key: "intra_op_thread_count" value: { string_value: "3" } }
parameters { key: "execution_mode" value: { string_value: "0" } }
"""


def apply(config, spec=SPEC, labels=b"cat\ndog\nguinea pig\n"):
    files = {"config.pbtxt": config if isinstance(config, bytes) else config.encode(), "labels.txt": labels}

    def read(name):
        if name not in files:
            raise NotFound(f"{name!r} does not exist")
        return files[name]

    return triton.apply_config(spec, read)


def test_a_full_config_gives_its_settings():
    spec = apply(FULL)
    assert spec.policy == VersionPolicy(latest=2)
    assert spec.batching == Batching(max_size=16, max_wait_s=0.0005)
    assert spec.class_labels == {"scores": ("cat", "dog", "guinea pig")}
    assert (spec.slots, spec.threads, spec.queue.priorities.policy.requests) == (2, 3, 64)
    assert spec.queue.preferred_rows == {4, 8}


def test_what_has_no_effect_is_named_in_one_warning(caplog):
    with caplog.at_level(logging.WARNING):
        apply(FULL)
    (warning,) = caplog.messages
    assert set(warning.partition("here: ")[2].split(", ")) == {
        "instance_group.kind (the model runs on CPU)",
        "instance_group.gpus",
        "optimization",
        "parameter 'execution_mode'",
    }


def test_a_delay_that_no_batch_size_goes_with_is_named(caplog):
    apply("dynamic_batching { max_queue_delay_microseconds: 100 }")
    assert "it needs a max_batch_size" in caplog.text


def test_a_config_that_only_describes_the_model_changes_nothing(caplog):
    config = 'name: "classifier" backend: "onnxruntime" input { name: "x" dims: 3 reshape { shape: 3 } }'
    assert replace(apply(config), triton=SPEC.triton) == SPEC
    assert not caplog.messages


def test_a_config_as_tritons_own_schema_prints_it_reads_the_same():
    printed = text_format.MessageToString(text_format.Parse(FULL, model_config_pb2.ModelConfig()))
    assert apply(printed) == apply(FULL)


def test_the_schema_is_tritons():
    def fields(message):
        return {
            field.name: (
                field.number,
                field.type,
                field.is_repeated,
                field.message_type and fields(field.message_type),
                field.enum_type and {value.name: value.number for value in field.enum_type.values},
            )
            for field in message.fields
        }

    assert fields(schema("triton_config").ModelConfig.DESCRIPTOR) == fields(
        model_config_pb2.ModelConfig.DESCRIPTOR
    )


@pytest.mark.parametrize(
    ("config", "batching"),
    [
        ("max_batch_size: 8 dynamic_batching {}", Batching(max_size=8)),
        ("max_batch_size: 8", "off"),
        ("max_batch_size: 0", "off"),
        ("max_batch_size: 0 dynamic_batching {}", "off"),
        ("dynamic_batching {}", "auto"),
    ],
)
def test_requests_are_merged_only_where_the_config_allows(config, batching):
    assert apply(config).batching == batching


@pytest.mark.parametrize(
    ("config", "policy"),
    [
        ("version_policy { all {} }", VersionPolicy(latest=None)),
        ("version_policy: { specific: { versions: [3, 1, 3] } }", VersionPolicy(specific=(1, 3))),
        ("version_policy {}", VersionPolicy()),
    ],
)
def test_version_policies(config, policy):
    assert apply(config).policy == policy


def test_the_named_file_is_served_whatever_lies_beside_it(tmp_path):
    models.write(tmp_path / "m/1/model.onnx", models.add(1))
    models.write(tmp_path / "m/1/tuned.onnx", models.add(2))
    models.write(tmp_path / "m/config.pbtxt", 'default_model_filename: "tuned.onnx"')
    with serve(tmp_path) as server, server.client() as client:
        assert infer(client, "m", {"x": np.zeros((1, 1), np.float32)}).as_numpy("y").item() == 2


def test_the_operators_own_settings_win():
    spec = ModelSpec(name="m", runtime="onnxruntime", slots=5, threads=1)
    config = FULL.replace('platform: "onnxruntime_onnx"', 'backend: "openvino"')
    result = apply(config, spec)
    assert (result.runtime, result.slots, result.threads) == ("onnxruntime", 5, 1)
    assert apply(config).runtime == "openvino"


def test_a_gpu_takes_the_count_of_the_gpu_group():
    assert apply(FULL, ModelSpec(name="classifier", device="CUDA")).slots == 4


@pytest.mark.parametrize(
    ("groups", "without_gpu", "with_gpu"),
    [
        ("{ count: 3 }", 3, 3),
        ("{ kind: KIND_CPU }, { kind: KIND_CPU }, { count: 9 passive: true }", 2, 2),
        ("{ count: 2 kind: KIND_GPU gpus: [0, 1] }, { kind: KIND_CPU }", 1, 5),
    ],
)
def test_a_python_model_has_a_process_for_each_instance(monkeypatch, groups, without_gpu, with_gpu):
    for has_gpu, expected in ((False, without_gpu), (True, with_gpu)):
        monkeypatch.setattr(triton.backends, "has_gpu", partial(bool, has_gpu))
        assert apply(f'backend: "python" instance_group [{groups}]').processes == expected


def test_a_config_with_no_backend_follows_the_files_even_if_they_come_later(tmp_path):
    config = "instance_group { count: 3 }" + parameters(TF_SIGNATURE_DEF="other")
    models.write(tmp_path / "config.pbtxt", config)
    source = FileSource(Disk(), str(tmp_path), "m", SPEC)
    assert source.specs()[0].processes == 1
    models.write(tmp_path / "1/model.py", "class TritonPythonModel: ...")
    assert source.specs()[0].processes == 3
    models.write(tmp_path / "2/model.savedmodel/saved_model.pb", b"")
    assert source.specs()[0].tensorflow.signature == "other"


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ('output { name: "y" dims: 4 reshape { shape: [2, 3] } }', "reshape of output 'y'"),
        ('input { name: "x" dims: [-1, 4] reshape { shape: [4, -1] } }', "reshape of input 'x'"),
        ('input [{ name: "x" }, { name: "x" }]', "input 'x' is declared 2 times"),
        ('input { name: "x" is_shape_tensor: true }', "is_shape_tensor"),
        (
            'sequence_batching { control_input { name: "S" control {} } }',
            "control_input 'S' needs two values",
        ),
        ("sequence_batching { oldest { max_candidate_sequences: 99999999 } }", "the limit is 65536"),
        ('platform: "ensemble" ensemble_scheduling { step [] }', "at least one step"),
        ('output { name: "y" } ensemble_scheduling { step { model_name: "m" } }', "ensemble tensor 'y'"),
        ('batch_input [{ target_name: "n" }]', "batch_input ['n'] needs one source_input"),
        ("dynamic_batching { priority_levels: 2 }", "priority level 0; expected 1 to 2"),
        (
            'model_warmup { inputs { key: "x" value { input_data_file: "../x" } } }',
            "inside the model's folder",
        ),
        ('model_repository_agents { agents { name: "checksum" } }', "model_repository_agents"),
        ('backend: "onnxruntime" model_transaction_policy { decoupled: true }', "decoupled"),
        ('platform: "tensorrt_plan"', "platform 'tensorrt_plan' is not supported; a TensorRT plan"),
        ('backend: "dali"', "backend 'dali'"),
        ('backend: "pytorch" runtime: "mine.py"', "runtime 'mine.py'"),
        (
            'backend: "fil" parameters { key: "model_type" value { string_value: "treelite_checkpoint" } }',
            "treelite_checkpoint",
        ),
        ('default_model_filename: "../other.onnx"', "default_model_filename"),
        ('backend: "openvino"' + parameters(CPU_EXTENSION_PATH="x.so"), "CPU_EXTENSION_PATH"),
        ('parameters { key: "intra_op_thread_count" value { string_value: "-1" } }', "intra_op_thread_count"),
        ("max_batch_size: -1", "max_batch_size is -1"),
        ("instance_group { count: 100000 }", "the limit is 256"),
        ("version_policy { latest {} }", "num_versions"),
        ("version_policy { specific {} }", "version_policy.specific"),
        ("version_policy { specific { versions: -1 } }", "version_policy.specific"),
    ],
)
def test_what_would_change_answers_is_refused_by_name(config, named):
    with pytest.raises(ConfigError, match=r"^'config\.pbtxt'") as refusal:
        apply(config)
    assert named in str(refusal.value)


@pytest.mark.parametrize("name", ["../labels.txt", "/labels.txt", "a/../../b", r"..\\b", "C:b", r"a\000"])
def test_a_label_file_outside_the_folder_is_refused(name):
    with pytest.raises(ConfigError, match="inside the model's folder"):
        apply(f'output {{ name: "y" label_filename: "{name}" }}')


def test_a_label_file_that_has_not_arrived_is_not_a_fault_of_the_config():
    with pytest.raises(NotFound, match=r"later\.txt"):
        apply('output { name: "y" label_filename: "later.txt" }')


def test_a_label_keeps_the_number_of_its_line():
    labels = "\nb\u2028c \n\nd\n\n".encode()
    assert apply(FULL, labels=labels).class_labels["scores"] == ("", "b\u2028c", "", "d")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_labels_are_read_as_they_were_typed(encoding):
    labels = ("crème brûlée", "", "5 € … ß", "a\\xe9", "café")
    assert apply(FULL, labels="\r\n".join(labels).encode(encoding)).class_labels["scores"] == labels


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_bom_and_other_line_ends_change_nothing(newline):
    def saved(text):
        return text.replace("\n", newline).encode("utf-8-sig")

    assert apply(saved(FULL), labels=saved("cat\ndog\nguinea pig")) == apply(FULL)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            "\n  Max_Batch_Size: 8",
            "line 2, column 3: unknown field 'Max_Batch_Size'; did you mean 'max_batch_size'",
        ),
        (
            "version_policy { zzz {} }",
            "line 1, column 18: unknown field 'zzz'; expected latest, all, specific",
        ),
        ("\n\nmax_batch_size: eight", "line 3, column 17: Couldn't parse integer: eight"),
        ("input { data_type: FP32 }", "has no value named FP32"),
        ("dynamic_batching {", 'Expected "}"'),
        (b'\nname: "caf\xe9"', "line 2, column 16: this string is not UTF-8"),
        (b"#" * (MAX_PBTXT_BYTES + 1), "the limit is"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_malformed_file_is_explained(config, message):
    with pytest.raises(ConfigError, match=r"^'config\.pbtxt'") as refusal:
        apply(config)
    assert message in str(refusal.value)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    start=st.integers(0, len(FULL)),
    length=st.integers(0, 12),
    text=st.text("{}[]<>:,;\"'\\#-.09xu \n\0é", max_size=5),
)
def test_a_damaged_file_loads_or_gets_a_one_line_error(start, length, text):
    try:
        outcome = apply(FULL[:start] + text + FULL[start + length :]).name
    except (ConfigError, NotFound) as error:
        outcome = str(error)
    assert outcome.isprintable()
