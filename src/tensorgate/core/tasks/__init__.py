"""What a servable can be asked to do. Protocols and backends share tasks, and know nothing of each other."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tensorgate.core.tensors import Tensors, size_in_bytes

Request = TypeVar("Request")
Result = TypeVar("Result")


def _pickled_size(request: Any) -> int:
    return len(pickle.dumps(request))


@dataclass(frozen=True)
class Task(Generic[Request, Result]):
    """One kind of call: the types of its request and its result, and whether results come in a stream.

    Requests and results must be picklable, since the model may run in another process. A task with no
    `route` is served as JSON at /v2/models/NAME/tasks/TASK, so msgspec must also know its types.
    """

    name: str
    request: type[Request]
    result: type[Result]
    streams: bool = False
    route: str | None = None
    """Where a protocol of its own serves it."""
    size: Callable[[Request], int] = _pickled_size
    """The bytes that a request holds, which count against the limit of a queue."""

    def __reduce__(self) -> str | tuple[Any, ...]:
        """`TENSORS` is compared by identity, so it must stay itself in another process."""
        return "TENSORS" if self is TENSORS else (Task, tuple(vars(self).values()))

    def url_path(self, model: str) -> str:
        return (self.route or f"/v2/models/{{model}}/tasks/{self.name}").replace("{model}", model)


TENSORS: Task[Tensors, Tensors] = Task(
    "tensors", dict, dict, route="/v2/models/{model}/infer", size=size_in_bytes
)
"""Named arrays in and out. Whether a model streams them is in its `Description`."""
