"""Makes INT8 versions of a model, with as few layers at full precision as the user's bound allows."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from tempfile import mkdtemp

import uvloop

from tensorgate.backends import Context, registry
from tensorgate.backends.failures import one_line
from tensorgate.backends.huggingface import ENCODER_FILES
from tensorgate.backends.mapping import read_mapping
from tensorgate.cli.measuring.tuning.candidates import MIN_INPUTS, Candidates
from tensorgate.cli.measuring.tuning.quantization.quantizer import Quantizer
from tensorgate.cli.measuring.tuning.quantization.versions import copy_companions
from tensorgate.cli.measuring.tuning.subject import DEFAULT, Int8Version, Overrides
from tensorgate.config.specs import ModelSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Call, Runner, RunnerWrapper, Servable
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Tensors
from tensorgate.errors import ConfigError

KEPT_SHARES = (0.1, 0.25, 0.5)
"""Of the layers. With over half at full precision, there is little to gain."""
_LIBRARIES = {".onnx": {"ONNX Runtime": "onnx_runtime", "NNCF": "openvino"}, ".xml": {"NNCF": "openvino"}}
"""By format. Each module's `quantizers` gives its methods, from the fastest to the most exact."""


def quantize(
    candidates: Candidates, destination: Path, scratch: Path, report: Callable[[str], object] = lambda _: None
) -> tuple[list[Overrides], list[str]]:
    """The admitted settings of each INT8 version that keeps the bound, and why others could not be made.

    The versions lie in `scratch`. One may be published to `destination` later.
    """
    spec = candidates.subject.spec(DEFAULT)
    try:
        _check_settings(spec, destination)
        network = _network(spec, candidates.path)
        feeds = _feeds(candidates, spec, network)
    except ConfigError as error:
        return [], [f"INT8: {error}"]

    def attempt(quantizer: Quantizer, keep: Collection[str]) -> Overrides:
        report(f"quantising ({quantizer.name}), with {len(keep)} layers at full precision")
        version = Path(mkdtemp(dir=scratch), "1")
        with _library_errors():
            folder = copy_companions(candidates.path, network, version, bool(spec.task))
            kept = tuple(sorted(quantizer.write(folder / quantizer.file_name, keep)))
            max_rows = 1 if quantizer.must_run_alone(kept) else None
        made = Int8Version(quantizer.name, version, kept, len(quantizer.layers))
        settings = Overrides(quantizer.runtime, candidates.cores, 1, max_rows, int8=made)
        if not candidates.admit(settings) and candidates.tried[settings].varies_with_batch:
            candidates.admit(settings := replace(settings, max_rows=1))
        tried = candidates.tried[settings]
        if str(destination) == spec.location and not tried.refusal and (key := _lacking(spec, settings)):
            tried.refusal = f"a server that watches that folder would serve it unchecked; first set {key}"
            candidates.drop(settings)
        return settings

    admitted, reasons = [], []
    for library, module in _LIBRARIES[network.suffix.lower()].items():
        report(f"reading the model for {library}")
        try:
            with _library_errors():
                quantizers = resolve_name(f"{__name__}.{module}:quantizers")(network, feeds)
            admitted += _first_within_bound(candidates, quantizers, attempt)
        except ConfigError as error:
            reasons.append(f"INT8 by {library}: {error}")
    return admitted, reasons


def _first_within_bound(
    candidates: Candidates,
    quantizers: Sequence[Quantizer],
    attempt: Callable[[Quantizer, Collection[str]], Overrides],
) -> list[Overrides]:
    """One that passes, or none. Each method is tried on all layers, and then the last keeps some.

    It begins by keeping the most, so that a hopeless bound is soon given up.
    """
    for quantizer in quantizers:
        if not (whole := candidates.tried[attempt(quantizer, ())]).refusal:
            return [whole.settings]
    if not whole.too_inexact or len(quantizer.layers) < 2:
        return []
    with _library_errors():
        ranked = quantizer.most_sensitive()
    *fewer, most = sorted({math.ceil(share * len(ranked)) for share in KEPT_SHARES})
    if candidates.tried[safest := attempt(quantizer, ranked[:most])].refusal:
        return []
    for count in fewer:
        if not candidates.tried[settings := attempt(quantizer, ranked[:count])].refusal:
            candidates.tried[safest].refusal = "fewer layers at full precision are enough"
            candidates.drop(safest)
            return [settings]
    return [safest]


def _check_settings(spec: ModelSpec, destination: Path) -> None:
    if spec.openvino.edits or spec.openvino.adapts:
        raise ConfigError("the model's settings change its inputs, so its file cannot be calibrated on them")
    if spec.policy.specific:
        raise ConfigError("the model's version policy would not serve a new version")
    if (spec.policy.latest != 1 or spec.labels) and str(destination) != spec.location:
        raise ConfigError("the model's other versions must stay served; name its own folder with --to")


def _lacking(spec: ModelSpec, settings: Overrides) -> str | None:
    """A key that a version was checked under, and that the model's entry needs before it can take it up."""
    if settings.max_rows == 1 and spec.batching != "off":
        return '"batching": "off"'
    return None if spec.runtime in (None, settings.runtime) else f'"runtime": "{settings.runtime}"'


def _network(spec: ModelSpec, path: Path) -> Path:
    """The file to quantise. Early releases of sentence-transformers kept it in a subfolder."""
    if spec.task:
        files = [file for depth in ("", "*/") for name in ENCODER_FILES for file in path.glob(depth + name)]
    else:
        files = [registry.choose(path, spec).path]
    if not files or files[0].suffix.lower() not in _LIBRARIES:
        raise ConfigError("only ONNX and OpenVINO IR files can be quantised")
    return files[0]


def _feeds(candidates: Candidates, spec: ModelSpec, network: Path) -> Sequence[Tensors]:
    """What the network is given for the calibration requests, under its own names."""
    if not candidates.held_out:
        raise ConfigError(
            f"it needs {MIN_INPUTS} different requests, to calibrate on some and be judged on the others; "
            "give more --inputs, or --split their rows"
        )
    workload = candidates.workload
    feeds = requests = [workload.requests[place] for place in candidates.calibration]
    if workload.task is not TENSORS:
        feeds = []
        pool, stats = ThreadPool(candidates.cores), Stats(spec.name, 1, spec.kind)
        context = Context(spec, pool, stats, wrap_network=partial(_Recorder, feeds))
        model = registry.load(registry.choose(candidates.path, spec), context)
        assert isinstance(model, Servable)

        async def ask() -> None:
            for request in requests:
                await model.infer(request, Call(task=workload.task))

        try:
            feeds.clear()  # of the samples that a load runs
            uvloop.run(ask())
        finally:
            model.close()
            pool.close(wait_s=0)
    own = {served: name for name, served in read_mapping(network).inputs.items()}
    return [{own.get(name, name): array for name, array in feed.items()} for feed in feeds]


class _Recorder(RunnerWrapper):
    def __init__(self, feeds: list[Tensors], runner: Runner) -> None:
        super().__init__(runner)
        self._feeds = feeds

    def run(self, inputs: Tensors, call: Call) -> Tensors:
        self._feeds.append(inputs)
        outputs: Tensors = self._runner.run(inputs, call)
        return outputs


@contextmanager
def _library_errors() -> Iterator[None]:
    """A quantiser that cannot handle a model must not cost the rest of the search."""
    logging.disable(logging.WARNING)  # their advice is for those who call them
    try:
        yield
    except ConfigError:
        raise
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error}; install it with: pip install 'tensorgate[quantize]'") from None
    except Exception as error:
        raise ConfigError(f"it cannot quantise this model: {one_line(error)}") from None
    finally:
        logging.disable(logging.NOTSET)
