import numpy as np
from numpy.typing import NDArray


def predict(scores: NDArray[np.float32], temperature: float = 1.0) -> NDArray[np.float32]:
    weights = np.exp((scores - scores.max(axis=-1, keepdims=True)) / temperature)
    return weights / weights.sum(axis=-1, keepdims=True)
