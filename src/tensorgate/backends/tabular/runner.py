"""Runs a library's model on tensors, within the thread budget."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from tensorgate.backends import Context
from tensorgate.backends.failures import one_line
from tensorgate.backends.tabular.predictor import Predictor, Rows, as_outputs, decoded
from tensorgate.core.scheduling.rows import join
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Runner, Signature, Traits
from tensorgate.core.tables import FP64, Prediction, Table
from tensorgate.core.tensors import ANY, Tensors, TensorSpec
from tensorgate.errors import ConfigError, Error, InvalidArgument, brief

log = logging.getLogger(__name__)


def threads_for(context: Context) -> int:
    """One unless more are asked for: on a few rows, waking a second thread costs more than it gains."""
    return min(context.spec.threads or 1, context.threads)


class ThreadLimit:
    """Holds the native libraries that are loaded by now to a model's share of the cores."""

    def __init__(self, threads: int, budget: int) -> None:
        self._threads = threads
        libraries = ThreadpoolController().lib_controllers
        self._openmp = [each for each in libraries if each.user_api == "openmp"]
        for blas in libraries:  # its one pool serves the whole process
            if blas.user_api == "blas" and blas.get_num_threads() > budget:
                blas.set_num_threads(budget)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """OpenMP's limit belongs to the calling thread, which other models use too."""
        before = [(each, each.get_num_threads()) for each in self._openmp]
        for each in self._openmp:
            each.set_num_threads(self._threads)
        try:
            yield
        finally:
            for each, count in before:
                each.set_num_threads(count)


class TabularRunner(Runner):
    """A `Predictor`, with an output for each of its methods. A value a row has the shape `[rows, 1]`.

    `table` is what callers send where that differs from the model's own, as under an MLflow signature.
    """

    def __init__(
        self,
        predictor: Predictor,
        context: Context,
        info: Mapping[str, str],
        table: Table | None = None,
        method: str | None = None,
    ) -> None:
        if context.spec.sequences is not None:
            raise ConfigError("a tabular model cannot be stateful; remove that setting")
        if context.spec.device.upper() != "CPU":
            log.warning("model %r runs on the CPU, as all tabular models do", context.spec.name)
        self._predictor = predictor
        self._table = table = table or predictor.table
        self._places = places_in(table, predictor.table)
        self.resources = ExitStack()
        self._types: dict[str, np.dtype[Any]] = {}
        self.threads, self.slots = threads_for(context), context.spec.slots or 1
        self._limit = ThreadLimit(self.threads, context.threads)
        self.traits = Traits(predictor.mixes_rows, fixed_work=False)

        method = method or predictor.methods[0]
        example = self._example()
        if example:
            outputs = {
                name: TensorSpec(array.dtype, (ANY, *(array.shape[1:] or (1,))))
                for name, array in example.items()
            }
            self._types = {name: spec.dtype for name, spec in outputs.items()}
        else:
            outputs = self._likely_outputs()
        signature = Signature(table.specs(), outputs, typed=bool(example), table=table)
        self.description = Description(
            {DEFAULT_SIGNATURE: signature},
            predictor.platform,
            info,
            class_labels=_class_labels(predictor.classes, outputs),
            prediction=Prediction(method, flat=method not in example or example[method].ndim == 1),
        )

    def run(self, inputs: Tensors, call: Call) -> Tensors:
        methods = self._predictor.methods
        if call.outputs:
            methods = tuple(
                each for each in methods if each in {n.rstrip("_0123456789") for n in call.outputs}
            )
        try:
            outputs = self._answer(inputs, methods)
        except Error:
            raise
        except (ValueError, TypeError, KeyError, IndexError, OverflowError, AttributeError) as error:
            if isinstance(error, AttributeError) and " accessor with " not in str(error):
                raise  # pandas words a column of the wrong type so, and any other is the model's own fault
            what = (
                f"it needs {error}"
                if isinstance(error, KeyError)
                else one_line(error).split(" Stack trace")[0]
            )
            raise InvalidArgument(f"the model cannot run on these rows: {what[:400]}") from None
        for name, array in outputs.items():
            if (dtype := self._types.get(name, array.dtype)) != array.dtype:  # as FP32 gives for FP32
                array = array.astype(dtype, casting="same_kind")
            outputs[name] = array[:, None] if array.ndim == 1 else array
        return wanted(outputs, call)

    def close(self) -> None:
        self.resources.close()

    def _answer(self, inputs: Tensors, methods: Sequence[str]) -> Tensors:
        if not any(array.size for array in inputs.values()):
            raise InvalidArgument("the request has no rows")
        with self._limit():
            results = self._predictor(self._rows(inputs), methods)
        return {name: array for each in methods for name, array in as_outputs(each, results[each])}

    def _rows(self, inputs: Tensors) -> Rows:
        name, first = next(iter(inputs.items()))
        if not self._table.columns:
            if len(inputs) == 1 and (name == self._table.matrix or first.shape[1:] not in ((), (1,))):
                return decoded(name, first)
            return {key: decoded(key, array.reshape(-1)) for key, array in inputs.items()}
        if first.ndim == 2:
            return first if self._places is None else first[:, self._places]
        sent, own = list(self._table.names), self._predictor.table.names or self._table.names
        names = sent if self._places is None else [sent[place] for place in self._places]
        return {
            key: decoded(name, inputs[name]) if name in inputs else np.full(len(first), np.nan)
            for key, name in zip(own, names, strict=True)
        }

    def _example(self) -> Tensors:
        """Its answer to made-up rows, which shows the outputs. Empty if it takes none of them."""
        for requests in self._table.made_up():
            try:
                return self._answer(join(requests), self._predictor.methods)
            except Exception as error:
                log.debug("a made-up request failed: %r", error)
        return {}

    def _likely_outputs(self) -> dict[str, TensorSpec]:
        outputs = dict.fromkeys(self._predictor.methods, TensorSpec(FP64, (ANY, ANY)))
        if isinstance(classes := self._predictor.classes, np.ndarray):
            outputs["predict"] = TensorSpec(dict(as_outputs("", classes))[""].dtype, (ANY, 1))
        return outputs


def wanted(outputs: Tensors, call: Call) -> Tensors:
    """The engine cannot check the names for a model whose outputs show only when it runs."""
    if unknown := [name for name in call.outputs or () if name not in outputs]:
        raise InvalidArgument(f"the model has no output {brief(unknown[0])}")
    return {name: outputs[name] for name in call.outputs} if call.outputs else outputs


def places_in(sent: Table, own: Table) -> list[int] | None:
    """Where each of the model's own columns is among those sent. None if they are in the same places."""
    places = {name.replace(" ", "_"): place for place, name in enumerate(sent.names)}
    places |= {name: place for place, name in enumerate(sent.names)}
    if sent.named and own.named and own.names.keys() <= places.keys():
        found = [places[name] for name in own.names]
        return None if found == list(range(len(sent.columns))) else found
    if own.columns and len(own.columns) != len(sent.columns):
        raise ConfigError(f"its signature has {len(sent.columns)} columns, and it takes {len(own.columns)}")
    return None


def _class_labels(classes: Any, outputs: Mapping[str, TensorSpec]) -> dict[str, tuple[str, ...]]:
    if classes is None:
        return {}
    if isinstance(classes, list) and classes and np.ndim(classes[0]):  # one array for each target
        labels = {f"predict_proba_{target}": tuple(map(str, each)) for target, each in enumerate(classes)}
        return {name: each for name, each in labels.items() if name in outputs}
    return {"predict_proba" if "predict_proba" in outputs else "predict": tuple(map(str, classes))}
