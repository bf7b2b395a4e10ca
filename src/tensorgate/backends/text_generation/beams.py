"""Beam search as Transformers defines it, for the models and requests that OpenVINO GenAI cannot run."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from tensorgate.backends.text_generation import stepwise
from tensorgate.backends.text_generation.settings import Decoding


class Beam(NamedTuple):
    tokens: list[int]
    """With the decoder's prompt."""
    score: float
    written: list[stepwise.Scored]
    parent: int = 0
    """The place of the beam that it continues."""


def search(
    decoder: stepwise.Decoder, prompt: list[int], config: Decoding, top: int
) -> Generator[None, None, list[Beam]]:
    """The finished beams, best first. It yields after each step.

    The decoder may have read all of the prompt but its last token.
    """
    width, most, ends = config.num_beams, config.max_new_tokens or 1, config.end_tokens
    running = [Beam(prompt, -1e9 if place else 0, []) for place in range(width)]
    finished: list[Beam] = []
    for length in range(1, most + 1):
        logits = decoder.read_beams([beam.tokens for beam in running], [beam.parent for beam in running])
        rows = [
            beam.score + stepwise.constrained(stepwise.log_softmax(row), beam.tokens, len(prompt), config)
            for beam, row in zip(running, logits, strict=True)
        ]
        scores, continued = np.concatenate(rows), []
        for rank, index in enumerate(stepwise.likeliest(scores, (1 + len(ends)) * width).tolist()):
            parent, token = divmod(index, logits.shape[1])
            written = [*running[parent].written, stepwise.scored(token, logits[parent], top)]
            beam = Beam([*running[parent].tokens, token], float(scores[index]), written, parent)
            if token not in ends and length < most:
                continued.append(beam)
            elif rank < width:
                finished.append(beam._replace(score=beam.score / length**config.length_penalty))
            if len(continued) == width:
                break
        running, finished = continued, sorted(finished, key=lambda beam: -beam.score)[:width]
        yield
        if running and len(finished) == width:
            longest = most if config.early_stopping == "never" and config.length_penalty > 0 else length
            reachable = running[0].score / longest**config.length_penalty
            if config.early_stopping is True or reachable <= finished[-1].score:
                break
    return finished
