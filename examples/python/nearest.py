from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

COLOURS = {"black": (0, 0, 0), "white": (255, 255, 255), "red": (255, 0, 0), "blue": (0, 0, 255)}


class Match(NamedTuple):
    name: list[str]
    distance: Annotated[NDArray[np.float32], (-1,)]


class Model:
    def __init__(self) -> None:
        self.names = list(COLOURS)
        self.palette = np.array(list(COLOURS.values()), np.float32)

    def predict(self, pixels: Annotated[NDArray[np.uint8], (-1, 3)]) -> Match:
        distances = np.linalg.norm(pixels[:, None] - self.palette, axis=-1)
        return Match([self.names[index] for index in distances.argmin(axis=1)], distances.min(axis=1))
