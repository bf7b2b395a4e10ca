from dataclasses import dataclass
from typing import Literal


@dataclass
class Flower:
    petal_length: float
    petal_width: float


@dataclass
class Guess:
    species: Literal["setosa", "versicolor", "virginica"]


def guess(flower: Flower) -> Guess:
    if flower.petal_length < 2.5:
        return Guess("setosa")
    return Guess("versicolor" if flower.petal_width < 1.75 else "virginica")


def predict(flowers: list[Flower]) -> list[Guess]:
    return [guess(flower) for flower in flowers]
