"""SavedModels on TensorFlow, loaded and run as TensorFlow Serving does it: as a graph in a session."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

# Otherwise each bad request is also written to standard error. Failures reach us as exceptions.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from tensorgate.backends import Context
from tensorgate.backends.devices import cuda_number
from tensorgate.backends.failures import one_line
from tensorgate.backends.tensorflow.runner import INIT_SIGNATURE, TensorFlowRunner, explain
from tensorgate.backends.tensorflow.session import Session
from tensorgate.config import pbtxt
from tensorgate.config.specs import ModelSpec
from tensorgate.core.servable import DEFAULT_SIGNATURE, Runner
from tensorgate.errors import ConfigError

_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_ASSET_COLLECTION = "saved_model_assets"


def load(file: Path, context: Context) -> Runner:
    spec, budget = context.spec, context.threads
    frozen = file.suffix.lower() == ".graphdef"
    meta_graph = _frozen_graph(file, spec) if frozen else _meta_graph(file, spec.tensorflow.tags)
    if name := spec.tensorflow.signature:
        if name not in (signatures := meta_graph.signature_def):
            raise ConfigError(f"{file.name!r} has no signature {name!r}; it has {sorted(signatures)}")
        signatures[DEFAULT_SIGNATURE].CopyFrom(signatures[name])
    with ExitStack() as on_failure:
        try:
            session = Session(meta_graph.graph_def, _config(spec, budget))
            on_failure.callback(session.close)
            _initialise(session, meta_graph, file.parent)
        except tf.errors.OpError as error:
            raise ConfigError(f"TensorFlow cannot load {file.name!r}: {explain(error)}") from None
        except KeyError as error:
            raise ConfigError(f"{file.name!r} refers to a node that its graph lacks: {error}") from None
        runner = TensorFlowRunner(spec.name, session, meta_graph.signature_def)
        on_failure.pop_all()
    # Runs share TensorFlow's thread pools, so one alone still gets every core, and a caller only waits.
    # Twice as many runs as cores keep those pools fed between one run and the next.
    runner.slots, runner.threads = spec.slots or 2 * budget, 0
    return runner


def _meta_graph(file: Path, tags: tuple[str, ...]) -> Any:
    model = saved_model_pb2.SavedModel()
    try:
        if file.suffix.lower() == ".pbtxt":
            text_format.Parse(pbtxt.decode(file.read_bytes(), file.name), model)
        else:
            model.ParseFromString(file.read_bytes())
    except (DecodeError, text_format.ParseError) as error:
        raise ConfigError(f"{file.name!r} is not a SavedModel: {one_line(error)}") from None
    for meta_graph in model.meta_graphs:
        if set(meta_graph.meta_info_def.tags) == set(tags):
            return meta_graph
    found = [list(meta_graph.meta_info_def.tags) for meta_graph in model.meta_graphs]
    raise ConfigError(f"{file.name!r} has no graph with the tags {list(tags)}; its graphs have {found}")


def _frozen_graph(file: Path, spec: ModelSpec) -> Any:
    """A GraphDef has no signature, so it gets the tensors that its config.pbtxt names."""
    from tensorgate.config.triton.completion import model_side
    from tensorgate.config.triton.model_config import batch_inputs, stated_config

    config, meta_graph = stated_config(spec), meta_graph_pb2.MetaGraphDef()
    if not (config.input and config.output):
        raise ConfigError(
            f"{file.name!r} does not say what its inputs and outputs are; list them in config.pbtxt"
        )
    try:
        meta_graph.graph_def.ParseFromString(file.read_bytes())
    except DecodeError as error:
        raise ConfigError(f"{file.name!r} is not a GraphDef: {one_line(error)}") from None
    declared, signature = model_side(config), meta_graph.signature_def[DEFAULT_SIGNATURE]
    nodes = {node.name for node in meta_graph.graph_def.node}
    for infos, names in (
        (signature.inputs, [*declared.inputs, *batch_inputs(config)]),
        (signature.outputs, declared.outputs),
    ):
        for name in names:
            if name.partition(":")[0] not in nodes:
                raise ConfigError(f"config.pbtxt names the tensor {name!r}, which {file.name!r} lacks")
            infos[name].name, infos[name].tensor_shape.unknown_rank = name, True
    return meta_graph


def _config(spec: ModelSpec, budget: int) -> Any:
    options = spec.tensorflow
    config = tf.compat.v1.ConfigProto(
        allow_soft_placement=True,
        # TensorFlow's own count of the cores overlooks a container's quota.
        intra_op_parallelism_threads=options.intra_op_threads or spec.threads or budget,
        inter_op_parallelism_threads=options.inter_op_threads or max(2, budget),
    )
    config.gpu_options.per_process_gpu_memory_fraction = options.gpu_memory_fraction
    if (number := cuda_number(spec, "TensorFlow")) is not None:
        if len(tf.config.list_physical_devices("GPU")) <= number:
            raise ConfigError(f"TensorFlow does not find device {spec.device!r}; check its CUDA libraries")
        config.gpu_options.visible_device_list = str(number)
        tf.config.experimental.enable_tensor_float_32_execution(not spec.full_precision)
    elif not options.any_gpu:
        config.device_count["GPU"] = 0
    try:
        return text_format.Merge(options.session_config, config)
    except text_format.ParseError as error:
        raise ConfigError(f"the session configuration is not a ConfigProto: {one_line(error)}") from None


def _initialise(session: Session, meta_graph: Any, folder: Path) -> None:
    own, listed = folder, _assets(meta_graph)
    if listed and (folder / "assets").is_dir():  # a signature may read one at every call
        own = Path(session.resources.enter_context(TemporaryDirectory(prefix="tensorgate-assets-")))
        shutil.copytree(folder / "assets", own / "assets")
    assets = {session.tensor(each.tensor_info.name): _path(own / "assets" / each.filename) for each in listed}
    if meta_graph.HasField("saver_def") and _needs_restoring(meta_graph, folder):
        saver = meta_graph.saver_def
        with TemporaryDirectory() as plain:  # TensorFlow reads a checkpoint's path as a glob pattern
            (link := Path(plain, "variables")).symlink_to(folder.absolute() / "variables")
            checkpoint = {session.tensor(saver.filename_tensor_name): _path(link / "variables")}
            session.run(assets | checkpoint, targets=[session.operation(saver.restore_op_name)])
    if name := _init_operation(meta_graph):
        session.run(assets, targets=[session.operation(name)])


def _needs_restoring(meta_graph: Any, folder: Path) -> bool:
    """Variables without a checkpoint fail the load, so that a half-copied version never takes over."""
    has_variables = any(node.op in ("VarHandleOp", "VariableV2") for node in meta_graph.graph_def.node)
    return has_variables or (folder / "variables" / "variables.index").exists()


def _assets(meta_graph: Any) -> list[Any]:
    packed = meta_graph.collection_def[_ASSET_COLLECTION].any_list.value
    return [*meta_graph.asset_file_def] or [meta_graph_pb2.AssetFileDef.FromString(p.value) for p in packed]


def _init_operation(meta_graph: Any) -> str | None:
    if INIT_SIGNATURE in meta_graph.signature_def:
        return str(meta_graph.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name)
    names = (name for key in _INIT_COLLECTIONS for name in meta_graph.collection_def[key].node_list.value)
    return next(names, None)


def _path(path: Path) -> Any:
    return np.array(os.fsencode(path), object)
