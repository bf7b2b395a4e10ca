"""Loads a model as a runner or, if it is decoupled, as a servable that streams."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorgate.backends import Context
from tensorgate.backends.triton_python.exchanges import Single, Stream
from tensorgate.backends.triton_python.host import Host
from tensorgate.backends.triton_python.instance import Instance
from tensorgate.config.specs import ModelSpec
from tensorgate.config.triton.backends import has_gpu
from tensorgate.config.triton.model_config import (
    NATIVE,
    Config,
    ModelConfig,
    model_config,
    normalise,
    signature_of,
)
from tensorgate.core.scheduling.batching import choose_batcher
from tensorgate.core.scheduling.model import Model, ModelWrapper
from tensorgate.core.scheduling.queue import Job, JobQueue
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Runner, Servable, Traits
from tensorgate.core.tensors import Tensors
from tensorgate.errors import ConfigError, Error, Unimplemented
from tensorgate.isolation.leases import RemoteLeaser


def load(file: Path, context: Context) -> Runner | Servable:
    spec, folder = context.spec, file.absolute().parent
    if not isinstance(context.lease, RemoteLeaser) or hasattr(Host, "current"):
        raise ConfigError(f"{file} is a Triton model, which needs a process to itself")
    config = model_config(spec)
    config.backend, config.default_model_filename = "python", file.name
    _choose_kinds(config, spec)
    host = Host(spec.name, context.stats.version, folder, context.process, spec.processes, context.lease)
    home = folder.parent if folder.name.isdecimal() else folder
    if "EXECUTION_ENV_PATH" in config.parameters and not any(
        (each / "requirements.txt").is_file() for each in (folder, home)
    ):
        raise ConfigError(
            "the parameter EXECUTION_ENV_PATH is not supported; list that environment's packages in a "
            "requirements.txt beside model.py, or install them where the server runs and remove the parameter"
        )
    instance = Instance(file, home, normalise(config), spec.triton.auto_complete, host)
    try:
        if not (instance.config.input or instance.config.output):
            raise ConfigError(
                f"{file} has no inputs or outputs; list them in config.pbtxt, or in `auto_complete_config`"
            )
        return Decoupled(instance, context) if host.decoupled else TritonRunner(instance)
    except BaseException:
        instance.close()
        raise


def _choose_kinds(config: Config, spec: ModelSpec) -> None:
    """An instance is told to use a GPU if the host has one, and its group asks for that or leaves it open."""
    written = ModelConfig.FromString(spec.triton.config or b"").instance_group
    for number, group in enumerate(config.instance_group):
        if not written or written[number].kind in (group.KIND_AUTO, group.KIND_GPU):
            group.kind = group.KIND_GPU if has_gpu() else group.KIND_CPU


class TritonRunner(Runner):
    """Gives each request to `execute` as it came, alone or in a list, and waits for its one response."""

    traits = Traits("Python code may have state or side effects", fixed_work=False)
    threads = 0  # it may only be waiting

    def __init__(self, instance: Instance) -> None:
        config = instance.config
        self.description = Description(
            {DEFAULT_SIGNATURE: signature_of(config)},
            "python",
            native={NATIVE: config.SerializeToString()},
            reads_sequences=True,
        )
        self.takes_lists = max(1, instance.max_rows)
        self.thread = instance.thread
        self._instance = instance
        self._running: list[Single] = []

    def run(self, inputs: Tensors, call: Call) -> Any:
        [outcome] = self.run_each([(inputs, call)])
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def run_each(self, requests: Sequence[tuple[Tensors, Call]]) -> Iterator[Tensors | Error]:
        self._running = exchanges = [Single(inputs, call) for inputs, call in requests]
        self._instance.submit(exchanges)
        for exchange in exchanges:
            yield exchange.outcome.get()
        self._running = []

    def interrupt(self, call: Call) -> None:
        for exchange in self._running:
            exchange.interrupt()

    def outage(self) -> str | None:
        return self._instance.outage

    def close(self) -> None:
        self._instance.close()


class _Starter(TritonRunner):
    """For a decoupled model, a run lasts until `execute` returns. The responses go their own way."""

    def __init__(self, instance: Instance, streams: dict[int, Stream]) -> None:
        super().__init__(instance)
        self._streams = streams

    def run_each(self, requests: Sequence[tuple[Tensors, Call]]) -> Iterator[Tensors | Error]:
        streams = [stream for _, call in requests if (stream := self._streams.get(id(call)))]
        self._instance.submit(streams)
        for stream in streams:
            stream.returned.wait()
        return iter([{}] * len(requests))


class Decoupled(ModelWrapper):
    """A model that sends any number of responses to each request, whenever and from wherever it likes."""

    def __init__(self, instance: Instance, context: Context) -> None:
        spec, stats = context.spec, context.stats
        self._name = spec.name
        self._streams: dict[int, Stream] = {}
        """By the identity of their calls."""
        self._open = JobQueue(spec.name, spec.queue, "open streams")
        starter = _Starter(instance, self._streams)
        starter.description = replace(
            starter.description,
            streams=True,
            decoupled=True,
            class_labels=spec.class_labels,
            output_ranks=spec.output_ranks,
        )
        stats.slots = stats.streams = 1
        batcher = choose_batcher(spec.name, starter, spec.batching if starter.takes_lists > 1 else "off")
        super().__init__(Model(starter, batcher, context.pool, spec.queue, stats, spec.hang_s))

    async def infer(self, inputs: Tensors, call: Call) -> Any:
        how = "with exec(decoupled=True)" if call.caller else "with ModelStreamInfer or generate_stream"
        raise Unimplemented(
            f"model {self._name!r} is decoupled, so it may give many responses; call it {how}"
        )

    async def stream(self, inputs: Tensors, call: Call) -> AsyncGenerator[Tensors]:
        self._open.add(job := Job(None, call, size=call.task.size(inputs)))
        self._streams[id(call)] = stream = Stream(inputs, call)
        starting = asyncio.create_task(self._start(stream))
        try:
            while item := await stream.take():
                outputs, call.reply = item
                yield outputs
        finally:
            stream.leave()
            del self._streams[id(call)]
            self._open.remove([job])
            if not stream.closed:
                starting.cancel()

    async def _start(self, stream: Stream) -> None:
        try:
            await self._model.infer(stream.inputs, stream.call)
        except Error as error:
            stream.fail(error)
