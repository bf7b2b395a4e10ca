"""XGBoost and LightGBM, as boosters and in their scikit-learn classes.

Categories become their codes here. So the libraries get a plain matrix, which takes them a fraction of the
time of a DataFrame, and one pass over the trees gives both `predict` and `predict_proba`.
"""

import logging
import re
import sys
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from tensorgate.backends.tabular.predictor import Predictor, Rows, categorical
from tensorgate.core.tables import Column, Table
from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError, InvalidArgument, brief

log = logging.getLogger(__name__)

Categories = Mapping[str, Sequence[Any]]
_GIVE_CATEGORIES = 'list them in the order of their codes, under "options": {"categories": {COLUMN: [...]}}'


def as_booster(model: Any, threads: int, categories: Categories) -> "Booster | None":
    """None for a model of another library, and for a user's subclass, which may predict in its own way."""
    kind = {"xgboost": XGBoost, "lightgbm": LightGBM}.get(type(model).__module__.partition(".")[0])
    return kind(model, threads, categories) if kind else None


class Booster(Predictor):
    """Boosted trees. `predict` is the model's own: a class for a classifier, and a score for a booster."""

    def __init__(self, names: Sequence[str] | None, width: int, classes: Any) -> None:
        self._names = list(names or map(str, range(width)))
        self._codes: dict[int, dict[Any, int]] = {}
        self.table = Table(tuple(map(Column, self._names)), named=bool(names), takes_codes=True)
        self.classes = classes
        self.methods = ("predict",) if classes is None else ("predict", "predict_proba")

    def __call__(self, rows: Rows, methods: Collection[str]) -> dict[str, Any]:
        if isinstance(rows, Mapping):
            rows = np.column_stack([self._numbers(*each) for each in enumerate(rows.values())])
        return self._predict(rows, methods)

    def needs_codes(self, frame: Any) -> bool:
        """Whether a DataFrame has plain values where the model was fitted on categories."""
        return bool(self._codes) and all(dtype.name != "category" for dtype in frame.dtypes)

    @abstractmethod
    def _predict(self, matrix: Array, methods: Collection[str]) -> dict[str, Any]: ...

    def _unknown_code(self, place: int, value: Any) -> float:
        return np.nan

    def _set_categories(self, stored: Mapping[int, Sequence[Any]], given: Categories) -> None:
        if unknown := given.keys() - self._names:
            raise ConfigError(f"the categories are for {min(unknown)!r}, and the model has no such column")
        columns = list(self.table.columns)
        for place, values in ({**stored} | {self._names.index(k): v for k, v in given.items()}).items():
            self._codes[place] = {value: code for code, value in enumerate(values) if value is not None}
            columns[place] = categorical(self._names[place], values)
        self.table = Table(tuple(columns), self.table.named, takes_codes=True)

    def _numbers(self, place: int, values: Array) -> Array:
        if (codes := self._codes.get(place)) is None:
            return values.astype(np.float64)
        found = [np.nan if each is None or each != each else codes.get(each, -1) for each in values.tolist()]
        numbers = np.array(found, np.float64)
        for row in np.flatnonzero(numbers < 0):
            numbers[row] = self._unknown_code(place, values[row : row + 1].tolist()[0])
        return numbers


def _both_classes(scores: Array) -> Array:
    return scores if scores.ndim > 1 else np.column_stack((1.0 - scores, scores))


class XGBoost(Booster):
    """As in the library, the scikit-learn classes stop at `best_iteration`, and a `Booster` does not."""

    platform = "xgboost"

    def __init__(self, model: Any, threads: int, categories: Categories) -> None:
        self._estimator = model if hasattr(model, "get_booster") else None
        self._booster = booster = model if self._estimator is None else model.get_booster()
        booster.set_param({"nthread": threads, "device": "cpu"})
        learner = msgspec.json.decode(booster.save_config())["learner"]
        objective, sizes = learner["objective"]["name"], learner["learner_model_param"]
        count = max(2, int(sizes["num_class"]))
        self._scores_classes = int(sizes.get("num_target", 1)) == 1 and (
            objective == "binary:logistic" or (objective == "multi:softprob" and count > 2)
        )
        self._is_linear = learner["gradient_booster"]["name"] == "gblinear"
        self._is_classifier = hasattr(model, "predict_proba")
        self._settings: dict[str, Any] = {"validate_features": False}
        if self._estimator is not None:
            model.n_jobs, best = threads, booster.attr("best_iteration")
            self._settings["missing"] = model.missing
            self._settings["iteration_range"] = (0, 0 if best is None else int(best) + 1)
        has_classes = self._is_classifier or (self._estimator is None and self._scores_classes)
        super().__init__(
            booster.feature_names, booster.num_features(), np.arange(count) if has_classes else None
        )
        self._cut_short: dict[int, list[tuple[bytes, int, int]]] = {}
        """By column, the categories whose names XGBoost cut: what is left, the length, and the code."""
        self._set_categories(self._stored_categories(categories), categories)
        for place, kind in enumerate(booster.feature_types or ()):
            if kind == "c" and self.table.named and place not in self._codes:
                log.warning(
                    "column %r takes codes, not categories; to change that, %s",
                    self._names[place],
                    _GIVE_CATEGORIES,
                )

    def _predict(self, matrix: Array, methods: Collection[str]) -> dict[str, Any]:
        if self._estimator is not None and (
            self._is_linear or (self._is_classifier and not self._scores_classes)
        ):
            return {name: getattr(self._estimator, name)(matrix, validate_features=False) for name in methods}
        if self._is_linear:
            data = sys.modules["xgboost"].DMatrix(matrix, nthread=1)
            scores = self._booster.predict(data, validate_features=False)
        else:
            if matrix.shape[1] != len(self._names):
                raise ValueError(f"expected {len(self._names)} columns, got {matrix.shape[1]}")
            scores = self._booster.inplace_predict(matrix, **self._settings)
        if self.classes is None:
            return {"predict": scores}
        answer = {"predict": scores, "predict_proba": _both_classes(scores)}
        if self._is_classifier:
            answer["predict"] = scores.argmax(axis=1) if scores.ndim > 1 else (scores > 0.5).astype(np.int64)
        return answer

    def _stored_categories(self, given: Categories) -> dict[int, Sequence[Any]]:
        """XGBoost keeps them since 3.1. The columns of an older model take the codes."""
        if "c" not in (self._booster.feature_types or ()):
            return {}
        trees = msgspec.json.decode(self._booster.save_raw("json"))["learner"]["gradient_booster"]
        stored = trees.get("gbtree", trees)["model"].get("cats", {}).get("enc", ())
        return {
            place: self._texts(place, each) if "offsets" in each else each["values"]
            for place, each in enumerate(stored)
            if each["values"] and self._names[place] not in given
        }

    def _texts(self, place: int, stored: Mapping[str, list[int]]) -> list[str | None]:
        """XGBoost 3.1 and 3.2 count characters but store bytes, so accents push the last names out."""
        data, spans = bytes(byte % 256 for byte in stored["values"]), list(pairwise(stored["offsets"]))
        if not sys.modules["xgboost"].__version__.startswith(("3.1.", "3.2.")):
            try:
                return [data[start:end].decode() for start, end in spans]
            except UnicodeDecodeError:
                pass  # one of those releases saved it
        text = data.decode(errors="ignore")
        self._cut_short[place] = [
            (data[len(text[:start].encode()) :] if start <= len(text) else b"", end - start, code)
            for code, (start, end) in enumerate(spans)
            if end > len(text)
        ]
        if any(not left for left, _, _ in self._cut_short[place]):
            log.warning("XGBoost lost categories of column %r; %s", self._names[place], _GIVE_CATEGORIES)
        return [text[start:end] if end <= len(text) else None for start, end in spans]

    def _unknown_code(self, place: int, value: Any) -> float:
        cut = self._cut_short.get(place, ())
        for left, length, code in cut:
            if left and isinstance(value, str) and len(value) == length and value.encode().startswith(left):
                return code
        problem = f"column {self._names[place]!r} holds {brief(value)}, which is not among its categories"
        if any(not left for left, _, _ in cut):
            problem += f", or is one whose name XGBoost lost in saving; {_GIVE_CATEGORIES}"
        raise InvalidArgument(problem)


class LightGBM(Booster):
    """As in the library, a category that it does not know counts as missing."""

    platform = "lightgbm"

    def __init__(self, model: Any, threads: int, categories: Categories) -> None:
        self._estimator = model if hasattr(model, "get_params") else None
        self._booster = booster = model if self._estimator is None else model.booster_
        text, names = booster.model_to_string(), booster.feature_name()
        self._scores_classes = bool(re.search(r"^objective=(?:binary|multiclass)", text, re.MULTILINE))
        self._settings: dict[str, Any] = {"num_threads": threads}
        classes = None
        if self._estimator is not None:
            model.n_jobs = threads
            self._settings |= {k: v for k, v in model.get_params().items() if k.startswith("pred_early_stop")}
            classes = getattr(model, "classes_", None)
        elif self._scores_classes:
            classes = np.arange(max(2, booster.num_model_per_iteration()))
        unnamed = names == [f"Column_{place}" for place in range(len(names))]
        super().__init__(None if unnamed else names, len(names), classes)
        stored = booster.pandas_categorical or []
        if len(categories) >= len(stored):
            stored = []
        self._set_categories(dict(zip(_places(text, stored), stored, strict=True)), categories)

    def _predict(self, matrix: Array, methods: Collection[str]) -> dict[str, Any]:
        if self._estimator is not None and self.classes is not None and not self._scores_classes:
            return {name: getattr(self._estimator, name)(matrix) for name in methods}
        scores = self._booster.predict(matrix, **self._settings)
        if self.classes is None:
            return {"predict": scores}
        each = _both_classes(scores)
        predicted = scores if self._estimator is None else self.classes[each.argmax(axis=1)]
        return {"predict": predicted, "predict_proba": each}


def _places(model: str, stored: Sequence[Sequence[Any]]) -> list[int]:
    """The column of each list of categories, which LightGBM stores in order but without a name.

    An ordered category is not marked as one, and a column of plain codes is, so the ranges must tell.
    """
    if not stored:
        return []
    infos: list[str] = re.findall(r"^feature_infos=(.*)", model, re.MULTILINE)[0].split()
    listed = "".join(re.findall(r"^\[categorical_feature: ([\d,]*)\]", model, re.MULTILINE))
    marked = {int(place) for place in listed.split(",") if place}
    marked |= {place for place, info in enumerate(infos) if info[0] not in "[n"}

    def fits(place: int, categories: Sequence[Any]) -> bool:
        if place in marked:
            return all(int(code) < len(categories) for code in re.findall(r"-?\d+", infos[place]))
        return infos[place] == f"[0:{len(categories) - 1}]"

    def first_fits(places: Sequence[int], lists: Sequence[Sequence[Any]]) -> list[int]:
        rest = iter(places)
        return [next((place for place in rest if fits(place, each)), -1) for each in lists]

    for places in (sorted(marked), range(len(infos))):
        found = first_fits(places, stored)
        if -1 not in found and found == first_fits(places[::-1], stored[::-1])[::-1]:
            return found
    raise ConfigError(
        f"the model does not say which columns have the categories {brief(stored, 200)}; {_GIVE_CATEGORIES}"
    )
