"""Reads a model from each kind of file, and says when another version of its library wrote it."""

import logging
import re
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tensorgate.backends import Context, check_may_run_code
from tensorgate.backends.failures import one_line
from tensorgate.backends.tabular import beside, inspection
from tensorgate.backends.tabular.boosters import Categories, as_booster
from tensorgate.backends.tabular.predictor import Predictor
from tensorgate.backends.tabular.runner import TabularRunner, threads_for
from tensorgate.backends.tabular.trust import code_in_skops
from tensorgate.config.files import decode
from tensorgate.core.tables import Table
from tensorgate.core.usercode import UserCode
from tensorgate.errors import ConfigError, Error

log = logging.getLogger(__name__)

_OF_THE_EXTRA = ("sklearn", "xgboost", "lightgbm", "pandas", "scipy", "joblib", "cloudpickle", "skops")
_unpickling = threading.Lock()
"""The filter that catches a warning is the whole process's."""


class Saved(NamedTuple):
    model: Any
    differences: Mapping[str, tuple[str, str]] = {}
    """By library, the version that wrote the file and the one that is installed."""
    code: UserCode | None = None
    """The modules beside the file. They are closed with the runner, or when the load fails."""


def loader(read: Callable[[Path, Context], Saved]) -> Callable[[Path, Context], TabularRunner]:
    return lambda file, context: serve(read(file, context), file, context)


def serve(
    saved: Saved,
    file: Path,
    context: Context,
    table: Callable[[Table], Table] | None = None,
    method: str | None = None,
) -> TabularRunner:
    """`table` is given the model's own, and returns what callers send."""
    with ExitStack() as resources:
        if saved.code:
            resources.enter_context(saved.code)
        _check_is_model(saved.model, file)
        try:
            predictor = _predictor(saved.model, threads_for(context), context.options.categories)
        except (AttributeError, ValueError, KeyError) as error:
            raise _unreadable(file, error, saved.differences) from None
        info = name_differences(context.spec.name, saved.differences)
        runner = TabularRunner(predictor, context, info, table(predictor.table) if table else None, method)
        runner.resources = resources.pop_all()
        return runner


def _predictor(model: Any, threads: int, categories: Categories) -> Predictor:
    if booster := as_booster(model, threads, categories):
        return booster
    from tensorgate.backends.tabular.estimators import Estimator

    return Estimator(model, threads, categories)


def name_differences(name: str, differences: Mapping[str, tuple[str, str]]) -> dict[str, str]:
    """Logs them, and returns them for the model's metadata."""
    if not differences:
        return {}
    log.warning("model %r: %s", name, _advice(differences))
    return {"saved_with": ", ".join(f"{library} {saved}" for library, (saved, _) in differences.items())}


def read_pickle(file: Path, context: Context) -> Saved:
    import joblib

    check_may_run_code(context.spec, f"{file.name!r} is a pickle")
    return _unpickled(file, lambda: joblib.load(file), is_code=True)


def read_skops(file: Path, context: Context) -> Saved:
    import skops.io

    if code := code_in_skops(file):
        check_may_run_code(context.spec, code)
    return _unpickled(file, lambda: skops.io.load(file, skops.io.get_untrusted_types(file=file)), bool(code))


def read_xgboost(file: Path, context: Context) -> Saved:
    """A file that one of the scikit-learn classes saved is read by that class."""
    import xgboost

    data = file.read_bytes()
    if not re.match(rb"\{[A-Za-z#$]|binf", data) and b"{" in data[:8]:  # JSON, which an editor may have saved
        data = decode(data, file.name).strip().encode()
    found = re.search(rb'version"\s*:\s*\[\s*(\d+),\s*(\d+),\s*(\d+)', data[-200:])
    parts = [*map(int, found.groups())] if found else []
    if found := re.search(rb"version\[#L\0{7}\x03i(.)i(.)i(.)", data[-200:], re.DOTALL):
        parts = [*map(ord, found.groups())]
    version = ".".join(map(str, parts)) or xgboost.__version__
    differences = {"xgboost": (version, xgboost.__version__)} if version != xgboost.__version__ else {}
    try:
        model = xgboost.Booster({"nthread": 1}, model_file=bytearray(data))
        if kind := msgspec.json.decode(model.attr("scikit_learn") or "{}").get("_estimator_type"):
            model = (
                xgboost.XGBClassifier(n_jobs=1) if kind == "classifier" else xgboost.XGBRegressor(n_jobs=1)
            )
            model.load_model(bytearray(data))
    except (ValueError, TypeError) as error:
        if not data.startswith(b"{"):
            raise ConfigError(
                f"{file.name!r} is in neither of XGBoost's formats; if it is in the old binary one, "
                "load it with XGBoost 3.0 or earlier and save it as model.ubj"
            ) from None
        raise _unreadable(file, error, differences) from None
    return Saved(model, differences)


def read_lightgbm(file: Path, context: Context) -> Saved:
    """LightGBM aborts the process on a file that is cut short or has other line ends, so it sees neither."""
    import lightgbm

    text = decode(file.read_bytes(), file.name).lstrip()
    if "\nend of trees" not in text:
        raise ConfigError(f"{file.name!r} is a LightGBM model that is cut short; copy it again")
    try:  # without the sizes it reads one tree after another, and a fault is an exception
        return Saved(lightgbm.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1)))
    except (lightgbm.basic.LightGBMError, ValueError) as error:
        raise _unreadable(file, error) from None


READERS = {"pickle": read_pickle, "skops": read_skops, "xgboost": read_xgboost, "lightgbm": read_lightgbm}
load_pickle, load_skops = loader(read_pickle), loader(read_skops)
load_xgboost, load_lightgbm = loader(read_xgboost), loader(read_lightgbm)


def _unpickled(file: Path, load: Callable[[], Any], is_code: bool) -> Saved:
    """Only a file that is allowed to run code may import what is beside it."""
    category = import_module("sklearn.exceptions").InconsistentVersionWarning
    with _unpickling, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", category)
        failure, code = None, UserCode(file, run=False)
        try:
            model = beside.unpickle(code, load) if is_code else load()
        except (Exception, SystemExit) as error:
            failure = error
            code.close()
    notes: list[Any] = [each.message for each in caught if each.category is category]
    versions = [(note.original_sklearn_version, note.current_sklearn_version) for note in notes]
    differences = {"scikit-learn": versions[0]} if versions else {}
    if failure is None:
        return Saved(model, differences, code)
    if isinstance(failure, Error):
        raise failure
    if isinstance(failure, ModuleNotFoundError) and failure.name in _OF_THE_EXTRA:
        raise failure
    if not differences:  # it may have failed before any estimator was restored
        with file.open("rb") as opened:
            found = re.search(rb"_sklearn_version.{1,8}?(\d+\.\d+\.\d+)", opened.read(2**26), re.DOTALL)
        if found and found[1].decode() != (installed := import_module("sklearn").__version__):
            differences = {"scikit-learn": (found[1].decode(), installed)}
    raise _unreadable(file, failure, differences) from None


def _unreadable(file: Path, error: BaseException, differences: Mapping[str, tuple[str, str]] = {}) -> Error:
    if isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith(_OF_THE_EXTRA):
        return ConfigError(
            f"{file.name!r} needs the module {error.name!r}; install it, or put its file beside the model"
        )
    if found := re.search(
        r"attribute '(\w+)' on <module '__(?:mp_)?main__'|'__main__' has no attribute '(\w+)'", str(error)
    ):
        return ConfigError(
            f"{file.name!r} needs {found[1] or found[2]!r} from the script that saved it; "
            "put a .py file that defines it beside the model, or save the model with cloudpickle"
        )
    cause = one_line(error).split(" Stack trace")[0][:300]
    advice = _advice(differences) if differences else "it is damaged, cut short or of another kind"
    return ConfigError(f"{file.name!r} cannot be read ({type(error).__name__}: {cause}); {advice}")


def _advice(differences: Mapping[str, tuple[str, str]]) -> str:
    saved, installed = (" and ".join(f"{k} {v[side]}" for k, v in differences.items()) for side in (0, 1))
    pins = " ".join(f"{library}=={version}" for library, (version, _) in differences.items())
    return f"it was saved with {saved}, and this is {installed}; to match it, run: pip install {pins}"


def _check_is_model(model: Any, file: Path) -> None:
    kind = type(model).__name__
    if not any(hasattr(model, name) for name in ("predict", "predict_proba", "transform")) or hasattr(
        model,
        "to_numpy",  # pandas has a `transform` too
    ):
        items = model.items() if isinstance(model, dict) else enumerate(model) if type(model) is tuple else ()
        inside = [key for key, value in items if hasattr(value, "predict")]
        advice = f"save its item {inside[0]!r} alone" if inside else "save a fitted estimator"
        raise ConfigError(
            f"{file.name!r} holds a {kind}, which has no predict or transform; "
            f"{advice}, or use it from a model.py"
        )
    if inspection.kind_of(last := inspection.steps_of(model)[-1]) or hasattr(last, "__sklearn_is_fitted__"):
        from sklearn.exceptions import NotFittedError
        from sklearn.utils.validation import check_is_fitted

        try:
            check_is_fitted(last)
        except NotFittedError:
            raise ConfigError(
                f"{file.name!r} holds a {kind} that is not fitted; save it after `fit`"
            ) from None
