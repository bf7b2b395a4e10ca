"""scikit-learn's estimators and Pipelines, and any other object that has a `predict`."""

import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from tensorgate.backends.tabular import inspection
from tensorgate.backends.tabular.boosters import Categories, as_booster
from tensorgate.backends.tabular.predictor import Predictor, Rows
from tensorgate.core.tables import Table
from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError

_FORESTS = ("RandomForestClassifier", "RandomForestRegressor", "ExtraTreesClassifier", "ExtraTreesRegressor")


class Estimator(Predictor):
    """A Pipeline's transformers run once, however many of its methods are asked for."""

    def __init__(self, model: Any, threads: int, categories: Categories) -> None:
        # Columns have been matched by then, and scikit-learn would say this again at every request.
        warnings.filterwarnings("ignore", "X (has|does not have valid) feature names")
        *self._transformers, self._last = steps = inspection.steps_of(model)
        found = [name for name in ("predict", "predict_proba") if hasattr(self._last, name)]
        self.methods = tuple(found) or ("transform",)
        self.classes = getattr(self._last, "classes_", None)
        self._booster = as_booster(self._last, threads, categories)
        self._inputs = inspection.Inputs(model, self._booster_table)
        self.table = self._inputs.table
        self.mixes_rows = inspection.mixes_rows(model)
        self.platform = "sklearn_python" if inspection.has_own_code(model) else "sklearn"
        self._takes_texts = inspection.takes_texts(model)
        self._takes_dicts = inspection.takes_dicts(model)
        self._index = pd.Index(list(self.table.names)) if self.table.named else None
        names = next((step.feature_names_in_ for step in steps if hasattr(step, "feature_names_in_")), ())
        self._places = {name: place for place, name in enumerate(names)}
        for part in inspection.parts_of(model):
            _set_threads(part, threads)
        if categories and not self._booster:
            raise ConfigError("the option 'categories' is for XGBoost and LightGBM; remove it")
        is_forest = inspection.kind_of(self._last) in _FORESTS and self._last.n_outputs_ == 1
        self._forest = Forest(self._last) if is_forest else None

    def __call__(self, rows: Rows, methods: Collection[str]) -> dict[str, Any]:
        if self._forest and not self._transformers and (answer := self._forest(rows)):
            return answer
        data = self._data(rows)
        for step in self._transformers:
            data = step.transform(data)
        if self._forest and self._transformers and (answer := self._forest(data)):
            return answer
        if self._booster and isinstance(data, pd.DataFrame) and self._booster.needs_codes(data):
            found = self._booster.table.match(list(data))
            return self._booster({column.name: data[name].to_numpy() for column, name in found}, methods)
        if self._booster and isinstance(data, np.ndarray) and data.dtype.kind == "f":
            return self._booster(data, methods)
        if inspection.kind_of(self._last).endswith("KMeans"):  # it takes only the type that it was fitted on
            data = data.astype(self._last.cluster_centers_.dtype)
        return {name: getattr(self._last, name)(data) for name in methods}

    def _data(self, rows: Rows) -> Any:
        """In the form that the model was fitted on. It is a copy, since a transformer may write to it."""
        if not isinstance(rows, Mapping):
            return (
                rows.copy("K") if self._index is None else pd.DataFrame(rows, columns=self._index, copy=True)
            )
        if self._takes_texts:
            return next(iter(rows.values())).tolist()
        if self._takes_dicts:  # a key that only other records have is absent, not NaN
            records = zip(*(values.tolist() for values in rows.values()), strict=True)
            return [{k: v for k, v in zip(rows, each, strict=True) if v == v} for each in records]
        columns = {name: self._as_fitted(name, values) for name, values in rows.items()}
        if self.table.named:
            return pd.DataFrame(columns)
        if not self.table.columns:  # a first step that says nothing may pass its columns on to one that does
            order = sorted(rows, key=lambda name: self._places.get(name, len(self._places)))
            return pd.DataFrame({name: columns[name] for name in order})
        return np.column_stack(list(columns.values()))

    def _as_fitted(self, name: str, values: Array) -> Any:
        """A column in the type that it had in training."""
        if name in self._inputs.categories and not self._booster:  # the last step is given codes instead
            present = values[values == values].tolist()
            kinds = pd.Index(dict.fromkeys((*self.table.names[name].known, *present)))
            return pd.Categorical.from_codes(kinds.get_indexer(values), kinds)
        if values.dtype != object and name not in self._inputs.objects:
            return values
        if self._inputs.objects.get(name, self._inputs.missing) is None:
            return pd.Series([each if each == each else None for each in values.tolist()], dtype=object)
        return values.astype(object, copy=False)

    def _booster_table(self, step: Any) -> Table | None:
        with suppress(ConfigError):  # its file leaves a doubt, so it gets the columns as they are sent
            booster = self._booster if step is self._last else as_booster(step, 1, {})
            return booster.table if booster else None
        return None


class Forest:
    """A forest's own trees, summed in its own order, so that every bit of the answer is the same.

    The library spends nine tenths of a small call on checking the input and on dispatching each tree.
    """

    def __init__(self, forest: Any) -> None:
        self._trees = [each.tree_ for each in forest.estimators_]
        self._classes = getattr(forest, "classes_", None)
        self._width = forest.n_features_in_
        self._takes_nan = forest.estimators_[0].__sklearn_tags__().input_tags.allow_nan

    def __call__(self, data: Any) -> dict[str, Array] | None:
        """None for anything but a matrix that the library would take as it is."""
        if not (isinstance(data, np.ndarray) and data.dtype.kind == "f" and data.shape[1:] == (self._width,)):
            return None
        with np.errstate(over="ignore"):
            matrix = np.array(data, np.float32, order="C")
        if (np.isinf(matrix) if self._takes_nan else ~np.isfinite(matrix)).any():
            return None
        total = np.zeros((len(matrix), 1 if self._classes is None else len(self._classes)))
        for tree in self._trees:
            total += tree.predict(matrix)
        total /= len(self._trees)
        if self._classes is None:
            return {"predict": total[:, 0]}
        return {"predict": self._classes.take(total.argmax(axis=1)), "predict_proba": total}


def _set_threads(part: Any, threads: int) -> None:
    """A model remembers the `n_jobs` of its training, with which scikit-learn would start processes."""
    library = type(part).__module__.partition(".")[0]
    if hasattr(part, "get_params") and "n_jobs" in getattr(part, "__dict__", ()):
        with suppress(AttributeError):
            part.n_jobs = threads if library in ("xgboost", "lightgbm") else 1
    if library == "xgboost" and hasattr(part, "set_param"):
        part.set_param({"nthread": threads})
