"""Any other MLflow model, run by MLflow itself as a `python_function`."""

import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from tensorgate.backends import Context
from tensorgate.backends.failures import one_line
from tensorgate.backends.tabular import mlmodel
from tensorgate.backends.tabular.files import name_differences
from tensorgate.backends.tabular.mlmodel import Field
from tensorgate.backends.tabular.predictor import as_tensor, decoded
from tensorgate.backends.tabular.runner import ThreadLimit, threads_for, wanted
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Runner, Signature, Traits
from tensorgate.core.tables import INVOKE, Table
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import ANY, Tensors, TensorSpec
from tensorgate.errors import ConfigError, Error, Internal, InvalidArgument, brief

_NETWORKS = ("pytorch", "tensorflow", "keras", "transformers", "sentence_transformers")
"""Flavours whose runs are long enough to gain from every core."""
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "LOKY_MAX_CPU_COUNT", "TF_NUM_INTRAOP_THREADS")
"""The process is this model's own, so these reach whatever libraries it goes on to import."""


class Pyfunc(Runner):
    """JSON goes through the code of MLflow's scoring server, since no tensor holds nested values."""

    traits = Traits("Python code may have state or side effects", fixed_work=False)

    def __init__(self, file: Path, context: Context) -> None:
        model = mlmodel.read(file)
        if not model.pyfunc:
            raise ConfigError(
                f"this MLflow model has only the flavours {', '.join(model.flavors)}; "
                "log it again with a python_function flavour"
            )
        self.threads, self.slots = threads_for(context), context.spec.slots or 1
        if not (context.spec.threads or model.flavors.keys().isdisjoint(_NETWORKS)):
            self.threads = context.threads
        os.environ.update(dict.fromkeys(_THREAD_SETTINGS, str(self.threads)), MLFLOW_DISABLE_TELEMETRY="true")
        self._scratch = TemporaryDirectory(prefix="tensorgate-mlflow-")
        os.environ.setdefault("MLFLOW_TRACKING_URI", self._scratch.name)  # else a load may make ./mlruns
        from mlflow.exceptions import MlflowException
        from mlflow.pyfunc import load_model, scoring_server

        info = name_differences(context.spec.name, mlmodel.version_differences(file.parent))
        try:
            self._model = load_model(str(file.parent), suppress_warnings=True)
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"MLflow cannot load this model ({type(error).__name__}: {one_line(error)}); "
                f"install what it needs with: pip install -r {file.with_name('requirements.txt')}"
            ) from None
        self._refusal, self._scoring = MlflowException, scoring_server
        self._params, self._inputs = model.params, model.fields("inputs")
        self._limit = ThreadLimit(self.threads, self.threads)
        self._table = table = model.table() or Table()
        inputs = table.specs() if table.columns or not self._inputs else _specs(self._inputs, table.matrix)
        self._outputs = _specs(model.fields("outputs"), "predict")
        signature = Signature(inputs, self._outputs, typed=bool(self._outputs), table=table)
        self.description = Description(
            {DEFAULT_SIGNATURE: signature}, "mlflow", info, tasks=(TENSORS, INVOKE)
        )

    def run(self, request: Any, call: Call) -> Any:
        try:
            with self._limit():
                return self._infer(request, call) if call.task is TENSORS else self._invoke(request)
        except Error:
            raise
        except self._refusal as error:
            if error.get_http_status_code() >= 500 and "schema" not in error.message.lower():
                raise Internal(one_line(error)) from error
            cause = (
                error.__context__
            )  # MLflow hides the model's own exception behind a text that says nothing
            if cause and error.message.startswith("Encountered an unexpected error"):
                raise _failure(cause) from cause
            raise InvalidArgument(" ".join(error.message.rpartition("Error: ")[2].split())[:500]) from None
        except BaseException as error:  # sys.exit() too, which would end a thread of the pool
            raise _failure(error) from error

    def close(self) -> None:
        self._scratch.cleanup()

    def _invoke(self, body: bytes) -> bytes:
        try:
            params = msgspec.json.decode(body, type=_Params).params
        except msgspec.DecodeError:
            params = None  # MLflow takes NaN, and words the other faults
        if unknown := sorted((params or {}).keys() - set(self._params)):
            raise InvalidArgument(f"there is no param {brief(unknown[0])}; the signature has {self._params}")
        schema = self._model.metadata.get_input_schema()
        reply: str = self._scoring.invocations(body, "application/json", self._model, schema).response
        return reply.encode()

    def _infer(self, inputs: Tensors, call: Call) -> Tensors:
        params = {key: value for key, value in (call.parameters or {}).items() if key in self._params}
        result = self._model.predict(self._data(inputs), params=params or None)
        if isinstance(result, pd.DataFrame) and list(self._outputs) == ["predict"]:
            result = result.to_numpy()
        named = (
            result.items() if isinstance(result, pd.DataFrame | Mapping) else [(self._only_name(), result)]
        )
        outputs = {}
        for name, value in named:
            array = as_tensor(value)
            if spec := self._outputs.get(str(name)):
                if (
                    not np.can_cast(array.dtype, spec.dtype, "same_kind")
                    or array.dtype.hasobject != spec.dtype.hasobject
                ):
                    raise Internal(f"the model gave {array.dtype} for {name!r}; its signature says {spec}")
                array = array.astype(spec.dtype)
            outputs[str(name)] = array[:, None] if array.ndim == 1 else array
        return wanted(outputs, call)

    def _only_name(self) -> str:
        return next(iter(self._outputs)) if len(self._outputs) == 1 else "predict"

    def _data(self, inputs: Tensors) -> Any:
        """Copies, since the model may write to them."""
        binary = {each.name for each in self._inputs if each.type == "binary"}
        values = {name: a.copy() if name in binary else decoded(name, a.copy()) for name, a in inputs.items()}
        name, first = next(iter(values.items()), ("", np.empty(0)))
        if self._inputs and self._inputs[0].tensor:
            if self._table.columns and first.ndim == 1:
                first = np.column_stack(list(values.values()))
                values = {name: first}
            key = self._inputs[0].name
            return first if key is None else {key: first} if len(self._inputs) == len(values) == 1 else values
        if self._table.columns:
            labels = [place if each.name is None else each.name for place, each in enumerate(self._inputs)]
            if first.ndim == 2:
                return pd.DataFrame(first, columns=labels)
            return pd.DataFrame({label: values[str(label)] for label in labels if str(label) in values})
        if len(values) == 1 and (name == self._table.matrix or first.shape[1:] not in ((), (1,))):
            return first
        return pd.DataFrame({name: array.reshape(-1) for name, array in values.items()})


class _Params(msgspec.Struct):
    params: dict[str, Any] | None = None


def _failure(error: BaseException) -> Error:
    if isinstance(error, ValueError | TypeError | KeyError):
        return InvalidArgument(f"the model cannot run on these rows: {one_line(error)[:400]}")
    return Internal(f"the model failed: {error!r}")


def _specs(fields: list[Field], unnamed: str) -> dict[str, TensorSpec]:
    """Empty if tensors cannot stand for these."""
    specs = {}
    for place, each in enumerate(fields):
        if each.dtype is None or not each.required:
            return {}
        shape = [ANY if size < 0 else size for size in each.tensor.shape] if each.tensor else [ANY]
        name = (unnamed if len(fields) == 1 else place) if each.name is None else each.name
        specs[str(name)] = TensorSpec(each.dtype, (*shape, 1) if len(shape) == 1 else tuple(shape))
    return specs
