"""A graph and its session, through the binding under `tf.compat.v1.Session`.

The public classes wrap every node in Python objects that refer to each other, so they load slowly, check
the declared shapes that TensorFlow Serving ignores, and hold an unloaded model's memory until a collection.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.client import pywrap_tf_session as native

Tensor = Any
Operation = Any


class Session:
    """A TensorFlow graph with its variables.

    `run` may be called from many threads at once. Failures are `tf.errors.OpError`.
    """

    def __init__(self, graph_def: Any, config: Any) -> None:
        self.resources = ExitStack()
        """What must last as long as the session does."""
        self._graph = native.PyGraph()
        importing = native.TF_NewImportGraphDefOptions()
        options = native.TF_NewSessionOptions(config=config)
        try:
            native.TF_ImportGraphDefOptionsSetValidateColocationConstraints(importing, False)
            with _buffer(graph_def) as serialised:
                results = native.TF_GraphImportGraphDefWithResults(self._graph, serialised, importing)
            native.TF_DeleteImportGraphDefResults(results)
            self._session = native.TF_NewSession(self._graph, options)
        finally:
            native.TF_DeleteImportGraphDefOptions(importing)
            native.TF_DeleteSessionOptions(options)
        self._operations = {native.TF_OperationName(each): each for each in self._graph.new_operations()}

    def operation(self, name: str) -> Operation:
        """Raises `KeyError` if the graph has none of this name, as `tensor` does."""
        return self._operations[name.partition(":")[0]]

    def tensor(self, name: str) -> Tensor:
        operation, index = self.operation(name), name.partition(":")[2] or "0"
        if not index.isdecimal() or int(index) >= native.TF_OperationNumOutputs(operation):
            raise KeyError(name)
        tensor = native.TF_Output()
        tensor.oper, tensor.index = operation, int(index)
        return tensor

    def dtype(self, tensor: Tensor) -> Any:
        return tf.as_dtype(native.TF_OperationOutputType(tensor)).base_dtype

    def run(
        self,
        feeds: Mapping[Tensor, Any],
        fetches: Sequence[Tensor] = (),
        targets: Sequence[Operation] = (),
        timeout_s: float | None = None,
    ) -> list[Any]:
        run = native.TF_SessionRun_wrapper
        if timeout_s is None:
            return run(self._session, None, feeds, fetches, targets, None)  # type: ignore[no-any-return]
        milliseconds = min(max(1, math.ceil(timeout_s * 1000)), 2**31)
        with _buffer(tf.compat.v1.RunOptions(timeout_in_ms=milliseconds)) as options:
            return run(self._session, options, feeds, fetches, targets, None)  # type: ignore[no-any-return]

    def close(self) -> None:
        native.TF_CloseSession(self._session)
        native.TF_DeleteSession(self._session)
        del self._session, self._operations, self._graph
        self.resources.close()


@contextmanager
def _buffer(message: Any) -> Iterator[Any]:
    buffer = native.TF_NewBufferFromString(message.SerializeToString())
    try:
        yield buffer
    finally:
        native.TF_DeleteBuffer(buffer)
