"""XGBoost and LightGBM models, answered as Triton's FIL backend answers."""

import math
from pathlib import Path

import numpy as np

from tensorgate.backends import Context
from tensorgate.backends.failures import one_line
from tensorgate.backends.tabular import files
from tensorgate.backends.tabular.boosters import as_booster
from tensorgate.backends.tabular.runner import ThreadLimit, threads_for
from tensorgate.config.triton.model_config import Config, is_on, parameter
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Runner, Signature
from tensorgate.core.tensors import ANY, DTYPES, Array, Tensors, TensorSpec
from tensorgate.errors import ConfigError, InvalidArgument, brief

INPUT, OUTPUT = "input__0", "output__0"
FP32 = DTYPES["FP32"]


class Forest(Runner):
    """Gives each row of a matrix its score, its class or its classes' probabilities, from all the trees."""

    def __init__(self, file: Path, context: Context, config: Config) -> None:
        self.threads, self.slots = threads_for(context), context.spec.slots or 1
        self._probabilities = is_on(config, "predict_proba")
        self._classes = is_on(config, "output_class") or is_on(config, "is_classifier")
        self._threshold = _threshold(config)
        if parameter(config, "model_type") == "lightgbm":
            model = files.read_lightgbm(file, context).model
        else:
            model = files.read_xgboost(file, context).model
            model = model.get_booster() if hasattr(model, "get_booster") else model
            if '"multi:softmax"' in model.save_config():  # the same trees, without the choice of a class
                model.set_param("objective", "multi:softprob")
                self._classes = True
        booster = as_booster(model, self.threads, {})
        assert booster
        self._booster, self._limit = booster, ThreadLimit(self.threads, context.threads)
        declared = {each.name: math.prod(each.dims) for each in (*config.input, *config.output)}
        # A config may declare more columns than the trees came to use, and one or two for two classes.
        self._columns, self._width = len(booster.table.columns), declared.get(OUTPUT, 2)
        columns = max(self._columns, declared.get(INPUT, 0))
        example = self._answer(np.zeros((1, columns), FP32))
        signature = Signature(
            {INPUT: TensorSpec(FP32, (ANY, columns))}, {OUTPUT: TensorSpec(FP32, (ANY, example.shape[1]))}
        )
        self.description = Description({DEFAULT_SIGNATURE: signature}, "fil")

    def run(self, inputs: Tensors, call: Call, /) -> Tensors:
        try:
            scores = self._answer(inputs[INPUT])
        except ValueError as error:
            raise InvalidArgument(f"the model cannot run on these rows: {one_line(error)[:400]}") from None
        return {OUTPUT: scores}

    def _answer(self, matrix: Array) -> Array:
        with self._limit():
            scores = self._booster(matrix[:, : self._columns], ("predict",))["predict"]
        scores = np.asarray(scores, FP32).reshape(len(matrix), -1)
        binary = scores.shape[1] == 1
        if self._probabilities:
            return np.hstack([1 - scores, scores]) if binary and self._width != 1 else scores
        if self._classes:
            return (scores > self._threshold if binary else scores.argmax(1)[:, None]).astype(FP32)
        return scores


def _threshold(config: Config) -> np.float32:
    try:
        return np.float32(text := parameter(config, "threshold", "0.5"))
    except ValueError:
        raise ConfigError(f"parameter threshold is {brief(text)}; expected a number") from None
