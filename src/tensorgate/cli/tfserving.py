"""`tensorgate tfserving`, which takes the place of `tensorflow_model_server`."""

import argparse
import logging
import math
import os
import threading
from functools import partial
from pathlib import Path
from typing import Any

from tensorgate.cli import tfserving_flags
from tensorgate.cli.output import start_logging, tell
from tensorgate.cli.report import announce
from tensorgate.config.files import prefixed
from tensorgate.config.rollouts import state_folder
from tensorgate.config.specs import Spec
from tensorgate.config.tfserving import ModelList, read_message, specs_of, unavailable_label
from tensorgate.core.protos import schema
from tensorgate.engine import ServerCore
from tensorgate.errors import ConfigError, Error, InvalidArgument
from tensorgate.protocols.tfserving import warmup
from tensorgate.protocols.tfserving.reload import available_versions
from tensorgate.repository.stores import Stores
from tensorgate.server.lifecycle import serve

log = logging.getLogger(__name__)

START_FAILED = 255
WAIT_STEP_S = 0.25


def main(arguments: list[str]) -> int:
    try:
        flags, unknown = tfserving_flags.make_parser().parse_known_args(arguments)
        start_logging(flags.log_level, flags.log_format)
        tfserving_flags.check(flags, unknown)
        settings = tfserving_flags.server_settings(flags)
        engine = TfServingCore(flags)
        serve(engine, settings, partial(announce, engine, settings))
    except Error as error:
        tell(f"tensorgate: {error}", logging.ERROR)
        return START_FAILED
    return 0


class TfServingCore(ServerCore):
    """The engine of `tensorgate tfserving`, whose models come from its flags or its config file.

    `start` returns only once every model serves. From then on it follows the file, if it was told to poll.
    """

    def __init__(self, flags: argparse.Namespace) -> None:
        self._models = ModelList(
            tfserving_flags.model_defaults(flags),
            map(_absolute, flags.model_root),
            bool(flags.allow_version_labels_for_unavailable_models),
        )
        self._file: Path | None = flags.model_config_file
        self._file_poll_s: float = flags.model_config_file_poll_wait_seconds
        self._stopping = threading.Event()
        self._use(
            self._read(self._file) if self._file else specs_of(_one_model(flags), self._models.defaults)
        )
        warm_up = partial(warmup.replay_file, repeats=flags.num_request_iterations_for_warmup or 1)
        super().__init__(
            self._models,
            stores=Stores(state_folder()),
            poll_seconds=max(0, flags.file_system_poll_wait_seconds),
            warm_up=warm_up if flags.enable_model_warmup else None,
        )

    def start(self) -> None:
        super().start()
        if self._file and self._file_poll_s > 0:
            threading.Thread(
                target=self._follow, args=[self._file], name="tensorgate-config", daemon=True
            ).start()
        announced: list[str] = []
        while waiting := self._waiting():
            if waiting != announced:
                log.warning("the ports stay closed until these models have a version to serve: %r", waiting)
                announced = waiting
            if self._stopping.wait(WAIT_STEP_S):
                return
            self.repository.sync()
        for spec in () if self._models.free_labels else self._models.current:
            for label, version in spec.labels.items():
                if version not in available_versions(self, spec.name):
                    raise ConfigError(unavailable_label(spec.name, label, version))

    def close(self, wait_s: float = 30.0) -> bool:
        self._stopping.set()
        return super().close(wait_s)

    def _waiting(self) -> list[str]:
        """The models that may yet get a version. One whose loads have failed for good ends the start."""
        waiting = [spec.name for spec in self._models.current if not available_versions(self, spec.name)]
        for name in waiting:
            entry = self.catalog.entries.get(name)
            failures = entry.failures.values() if entry and not entry.loading else ()
            if failures and all(failure.retry_at == math.inf for failure in failures):
                raise self.repository.problems(name)[0]
        return waiting

    def _follow(self, file: Path) -> None:
        complaint = None
        while not self._stopping.wait(self._file_poll_s):
            try:
                specs = self._read(file)
                if specs != self._models.current:
                    if any(entry.serving for entry in self.catalog.entries.values()):
                        self._models.check_labels(specs, partial(available_versions, self))
                    self._use(specs)
                    log.info("following the changes in %r", str(file))
                    self.repository.sync()
                complaint = None
            except Error as error:
                if str(error) != complaint and not self._stopping.is_set():
                    log.error("keeping the current models: %s", error)
                complaint = str(error)

    def _read(self, file: Path) -> list[Spec]:
        with prefixed(repr(str(file)), InvalidArgument):
            return specs_of(read_message("ModelServerConfig", file), self._models.defaults)

    def _use(self, specs: list[Spec]) -> None:
        self._models.current = specs
        self._models.trust(specs)


def _one_model(flags: argparse.Namespace) -> Any:
    model = {
        "name": flags.model_name,
        "base_path": _absolute(flags.model_base_path),
        "model_type": "TENSORFLOW",
    }
    return schema("tfserving").ModelServerConfig(model_config_list={"config": [model]})


def _absolute(location: str) -> str:
    return location if "://" in location else os.path.abspath(location)  # noqa: PTH100 - links must stay unresolved
