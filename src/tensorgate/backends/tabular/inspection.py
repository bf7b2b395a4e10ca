"""What a fitted scikit-learn estimator shows: its columns' types, and whether it keeps rows apart."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np

from tensorgate.backends.tabular.predictor import categorical
from tensorgate.core.tables import Column, Table
from tensorgate.core.tensors import BYTES

_ROW_BY_ROW = (
    *("builtins", "collections", "numpy", "scipy", "pandas", "xgboost", "lightgbm", "ctypes"),
    *(
        f"sklearn.{name}"
        for name in """
        _loss calibration cluster compose covariance cross_decomposition discriminant_analysis dummy ensemble
        feature_extraction feature_selection frozen gaussian_process isotonic kernel_approximation
        linear_model metrics mixture model_selection multiclass multioutput naive_bayes neighbors
        pipeline preprocessing random_projection svm tree utils impute._base impute._knn decomposition._pca
        decomposition._truncated_svd decomposition._incremental_pca decomposition._kernel_pca
        decomposition._factor_analysis decomposition._fastica kernel_ridge neural_network
        """.split()  # noqa: SIM905
    ),
    "_loss",
)
"""Modules whose models answer each row by itself. NMF and IterativeImputer, for two, look at all rows."""
_PREFIXES = tuple(f"{module}." for module in _ROW_BY_ROW)
_PLAIN = (str, bytes, int, float, type(None), np.generic, type)
_WRAPPED = ("best_estimator_", "regressor_", "_preprocessor", "estimators_", "estimator_", "estimator")
_VECTORIZERS = ("CountVectorizer", "TfidfVectorizer", "HashingVectorizer")


def kind_of(part: Any) -> str:
    """The name of a class of scikit-learn's own, and nothing for any other, even one derived from it."""
    return type(part).__name__ if type(part).__module__.startswith("sklearn.") else ""


def parts_of(model: Any) -> Iterator[Any]:
    """Every object that a model holds, at any depth, but for numbers and strings."""
    seen, pending = set[int](), [model]
    while pending:
        if isinstance(part := pending.pop(), _PLAIN) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        if isinstance(part, dict):
            pending += part.values()
        elif isinstance(part, list | tuple | set):
            pending += part
        elif isinstance(part, np.ndarray):
            pending += part.ravel().tolist() if part.dtype == object else ()
        elif type(part).__module__.startswith(("sklearn.", "imblearn.")) or hasattr(part, "get_params"):
            pending += getattr(part, "__dict__", {}).values()


def has_own_code(model: Any) -> bool:
    """Whether a run may have side effects."""
    return not all(
        f"{_author(part).__module__}.".startswith(("sklearn.", *_PREFIXES)) for part in parts_of(model)
    )


def _author(part: Any) -> Any:
    return part if isinstance(part, FunctionType | BuiltinFunctionType | MethodType) else type(part)


def mixes_rows(model: Any) -> str | None:
    """Why one row's answer may depend on the others, or None if every part is known to keep them apart."""
    for part in parts_of(model):
        if not f"{_author(part).__module__}.".startswith(_PREFIXES):
            return f"{_author(part).__name__} is not known to keep rows apart"
        if kind_of(part) == "FunctionTransformer":
            for function in filter(None, (part.func, part.inverse_func)):
                if not isinstance(function, np.ufunc) or function.signature:
                    return "the function of a FunctionTransformer may mix rows"
        if kind_of(part) == "DummyClassifier" and part.strategy in ("stratified", "uniform"):
            return "it answers at random"
    return None


def steps_of(model: Any) -> list[Any]:
    """What a model calls in turn. The last one predicts."""
    if kind_of(model) in ("GridSearchCV", "RandomizedSearchCV") and hasattr(model, "best_estimator_"):
        return steps_of(model.best_estimator_)
    if kind_of(model) != "Pipeline":
        return [model]
    used = (step for _, step in model.steps if step is not None and not isinstance(step, str))
    return [part for step in used for part in steps_of(step)] or [model]


def takes_texts(model: Any) -> bool:
    """Whether it takes a list of texts, and not a table."""
    first = steps_of(model)[0]
    return kind_of(first) in _VECTORIZERS or any(map(takes_texts, _inner(first)[:1]))


def takes_dicts(model: Any) -> bool:
    """Whether it takes a list of records, and not a table."""
    kind = kind_of(first := steps_of(model)[0])
    if kind == "FeatureHasher":
        return bool(first.input_type == "dict")
    return kind == "DictVectorizer" or any(map(takes_dicts, _inner(first)[:1]))


class Inputs:
    """A model's columns, and how it saw them in training, which its answers depend on.

    `table_of` gives the columns of a step that is a booster, and None for any other.
    """

    def __init__(self, model: Any, table_of: Callable[[Any], Table | None]) -> None:
        first = steps_of(model)[0]
        names = getattr(first, "feature_names_in_", None)
        width = 1 if takes_texts(model) else getattr(first, "n_features_in_", 0)
        columns = [Column(str(name), None) for name in (range(width) if names is None else names)]
        if kind_of(first) == "ColumnTransformer" and names is not None:
            used = {place for _, _, places in _branches(first) for place in places}
            columns = [column._replace(required=place in used) for place, column in enumerate(columns)]
        self.objects: dict[str, Any] = {}
        """The columns that held objects, with what stood for a missing one: None and NaN are not alike."""
        self.missing = None if any(map(_knows_none, parts_of(model))) else np.nan
        """The likeliest for the strings of any other column."""
        self.categories: set[str] = set()
        """The columns that a booster got in pandas' type `category`."""
        self._columns, self._table_of = {each.name: each for each in columns}, table_of
        self._follow(model, list(self._columns))
        self.table = Table(tuple(self._columns.values()), named=names is not None)
        self.objects = {
            each.name: np.nan for each in self.table.columns if each.dtype == BYTES
        } | self.objects

    def _follow(self, model: Any, names: Sequence[str | None]) -> None:
        """Learn from the first step that does more than pass these columns on. None is a computed one."""
        for step in steps_of(model):
            kind = kind_of(step)
            if _passes_on(step):
                continue
            if getattr(step, "n_features_in_", len(names)) != len(names):
                return
            if kind == "SimpleImputer":
                for name, filler in zip(names, step.statistics_, strict=True):
                    if isinstance(filler, str) or step.statistics_.dtype != object:
                        self._settle(name, Column("", BYTES) if isinstance(filler, str) else Column(""))
                    if name and step.missing_values is None:
                        self.objects.setdefault(name, None)
                continue
            if kind == "ColumnTransformer":
                names = self._follow_branches(step, names)
                continue
            if kind in _VECTORIZERS:
                words = tuple(islice(getattr(step, "vocabulary_", ()), 100))
                self._settle(names[0], Column("", BYTES, known=words))
            elif kind and hasattr(step, "categories_"):
                for name, categories in zip(names, step.categories_, strict=True):
                    self._settle(name, categorical("", categories))
                    if name and categories.dtype == object:
                        self.objects.setdefault(name, None if None in categories.tolist() else np.nan)
            elif table := self._table_of(step):
                for name, column in zip(names, table.columns, strict=False):
                    self._settle(name, column)
                    self.categories |= {name} if name and column.known else set()
            elif inner_models := _inner(step):
                for each in inner_models:
                    self._follow(each, names)
            elif _takes_numbers(step):
                for name in names:
                    self._settle(name, Column(""))
            return

    def _follow_branches(self, step: Any, names: Sequence[str | None]) -> list[str | None]:
        """Returns the columns that come out of a ColumnTransformer."""
        after: list[str | None] = [None] * max(span.stop for span in step.output_indices_.values())
        for label, branch, places in _branches(step):
            self._follow(branch, taken := [names[place] for place in places])
            if _passes_on(branch):
                after[step.output_indices_[label]] = taken
        return after

    def _settle(self, name: str | None, found: Column) -> None:
        if name and (self._columns[name].dtype is None or found.known):
            self._columns[name] = self._columns[name]._replace(dtype=found.dtype, known=found.known)


def _knows_none(part: Any) -> bool:
    if kind_of(part) == "SimpleImputer":
        return part.missing_values is None
    categories = getattr(part, "categories_", ()) if kind_of(part).endswith("Encoder") else ()
    return any(each.dtype == object and None in each.tolist() for each in categories)


def _passes_on(step: Any) -> bool:
    return step == "passthrough" or (kind_of(step) == "FunctionTransformer" and step.func is None)


def _takes_numbers(step: Any) -> bool:
    if kind_of(step) == "FunctionTransformer":
        return isinstance(step.func, np.ufunc)
    return bool(kind_of(step)) and not kind_of(step).startswith(("Dummy", "Label", "Dict", "FeatureHasher"))


def _branches(columns: Any) -> list[tuple[str, Any, Sequence[int]]]:
    """Each transformer of a ColumnTransformer, with its name and the places of its columns."""
    places = columns._transformer_to_input_indices
    return [
        (name, each, places[name])
        for name, each, _ in columns.transformers_
        if each != "drop" and places[name]
    ]


def _inner(model: Any) -> list[Any]:
    """The models to which a meta-estimator hands its input."""
    kind = kind_of(model)
    if kind == "FeatureUnion":
        return [each for _, each in model.transformer_list]
    if kind == "CalibratedClassifierCV":
        return [each.estimator for each in getattr(model, "calibrated_classifiers_", ())]
    if kind.startswith(("RandomForest", "ExtraTrees", "GradientBoosting", "Bagging", "Isolation", "RFE")):
        return []
    for name in _WRAPPED if kind else ():
        if (inner := getattr(model, name, None)) is not None:
            return list(inner) if isinstance(inner, list) else [inner]
    return []
