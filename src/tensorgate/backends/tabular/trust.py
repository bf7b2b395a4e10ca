"""Tells, without loading it, whether a model's file would run its author's code."""

import re
from pathlib import Path

from tensorgate.backends.tabular import is_pickle, mlmodel
from tensorgate.errors import ConfigError

MAY_RUN_CODE = re.compile(
    r".*\.(?:py|pt2?|pth|torchscript|skops|(?:pkl|pickle|joblib|sav)(?:\.\w+)?)"
    r"|(?:.*/)?(?:MLmodel|(?:graph|config)\.pbtxt|(?:subconfig|tensorgate)\.json)",
    re.IGNORECASE | re.DOTALL,
)
"""The files that a server, on finding them in a folder, may run or obey."""
_HOLDS_ONLY_DATA = re.compile(
    r"numpy\.dtype|collections\.(?:OrderedDict|defaultdict)|sklearn\.tree\._tree\.Tree"
    r"|sklearn\.ensemble\._hist_gradient_boosting\.(?:predictor\.TreePredictor|binning\._BinMapper)"
    r"|sklearn\._loss\.(?:link|loss|_loss)\.[A-Z]\w+|sklearn\.calibration\._\w*Calib\w+"
    r"|(?:xgboost\.core|lightgbm\.basic)\.Booster|(?:xgboost|lightgbm)\.sklearn\.(?:XGB|LGBM)\w+"
)
"""Parts of everyday models that skops leaves to its caller to trust. They run no code of the file's."""


def code_in(file: Path) -> str | None:
    """What makes it code, as the start of a sentence. None for a file that is only data."""
    if file.name == mlmodel.MLMODEL:
        model = mlmodel.read(file)
        if model.native_flavor is None:
            return "this MLflow model is Python code"
        own, kind = model.model_file(file.parent)
        for other in sorted(set(file.parent.rglob("*")) - {file, own if kind == "skops" else None}):
            if MAY_RUN_CODE.fullmatch(name := str(other.relative_to(file.parent))):
                return f"this MLflow model has {name!r}, which counts as code"
        file = own
    else:
        kind = "pickle" if is_pickle(file.name) else file.suffix.lower().removeprefix(".")
    if kind == "skops":
        return code_in_skops(file)
    if kind == "pickle":
        return f"{file.name!r} is a pickle"
    return f"{file.name!r} is code" if MAY_RUN_CODE.fullmatch(file.name) else None


def code_in_skops(file: Path) -> str | None:
    """A type that nobody has vouched for may do anything when it is built or called."""
    try:
        import skops.io

        untrusted = skops.io.get_untrusted_types(file=file)
    except ModuleNotFoundError:
        raise ConfigError(
            f"{file.name!r} needs skops; install it with: pip install 'tensorgate[tabular]'"
        ) from None
    except Exception as error:
        raise ConfigError(f"{file.name!r} is not a skops file, or is cut short: {error}") from None
    unknown = [name for name in untrusted if not _HOLDS_ONLY_DATA.fullmatch(name)]
    return f"{file.name!r} holds {', '.join(unknown[:5])}, which counts as code" if unknown else None
