"""Decoding one sequence a token at a time on plain OpenVINO, with the logits in our hands.

OpenVINO GenAI shows no logits, and has no way to change them. So Whisper and encoder-decoder models are
decoded here, as are the requests to a language model that need a rule or a score which GenAI lacks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorgate.backends.text_generation.settings import Decoding
from tensorgate.core.tensors import Array

Scored = tuple[int, float, Sequence[tuple[int, float]]]
"""A token with its log probability, and the likeliest tokens with theirs."""


class Decoder:
    """One sequence's run of a decoder that optimum-intel exported. It holds that sequence's KV cache."""

    def __init__(self, compiled: Any, **inputs: Array) -> None:
        """`inputs` are the same at every step, as an encoder's result is.

        They are copied. OpenVINO would go on using a shared tensor's memory after this request has gone.
        """
        self.length = 0
        """How many tokens it has read."""
        self._request = compiled.create_infer_request()
        self._names = {name for port in compiled.inputs for name in port.names}
        self._inputs = inputs

    def read(self, tokens: Sequence[int]) -> list[Array]:
        """The outputs for those of a sequence's `tokens` that are new, with a row for each.

        The first output is the logits. The next call overwrites them all.
        """
        new = len(tokens) - self.length
        return [output[0, ..., -new:, :] for output in self._infer([tokens], [0])]

    def read_beams(self, beams: Sequence[Sequence[int]], parents: Sequence[int]) -> Array:
        """The logits after each of several sequences, which continue those at `parents` in the last call."""
        return self._infer(beams, parents)[0][:, -1]

    def _infer(self, rows: Sequence[Sequence[int]], parents: Sequence[int]) -> list[Array]:
        start = self.length if "beam_idx" in self._names else 0  # an export with no state reads all again
        self.length = len(rows[0])
        places = np.arange(start, self.length)
        inputs = {name: value.repeat(len(rows), axis=0) for name, value in self._inputs.items()} | {
            "input_ids": np.array([row[start:] for row in rows], np.int64),
            "attention_mask": np.ones((len(rows), self.length), np.int64),
            "position_ids": np.tile(places, (len(rows), 1)),
            "cache_position": places,
            "beam_idx": np.array(parents, np.int32),
        }
        given = {name: value for name, value in inputs.items() if name in self._names}
        outputs = self._request.infer(given, share_outputs=True)
        self._inputs = {}  # the request keeps its copies
        return list(outputs.values())


def constrained(logits: Array, tokens: Sequence[int], prompt_length: int, config: Decoding) -> Array:
    """The logits after `tokens`, under the penalties and bans as Transformers and OpenAI define them."""
    scores, written = logits.astype(np.float32), len(tokens) - prompt_length
    if (penalty := config.repetition_penalty) != 1:
        seen = np.unique(tokens)
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
    if config.logit_bias:
        scores[list(config.logit_bias)] += list(config.logit_bias.values())
    if written and (config.frequency_penalty or config.presence_penalty):
        seen, counts = np.unique(tokens[prompt_length:], return_counts=True)
        scores[seen] -= config.frequency_penalty * counts + config.presence_penalty

    def ends_with(start: Sequence[int]) -> bool:
        return not start or tokens[-len(start) :] == start

    banned = [*config.suppress_tokens, *(() if written else config.begin_suppress_tokens)]
    words = (word for word in config.bad_words_ids if word[1:] or word[0] not in config.eos_token_id)
    banned += [word[-1] for word in words if ends_with(word[:-1])]
    if size := config.no_repeat_ngram_size:
        banned += [
            tokens[end] for end in range(size - 1, len(tokens)) if ends_with(tokens[end - size + 1 : end])
        ]
    if written < (config.min_new_tokens or config.min_length - prompt_length):
        banned += config.end_tokens
    scores[[token for token in banned if 0 <= token < len(scores)]] = -np.inf
    forced = config.forced_bos_token_id if len(tokens) == 1 else None
    if config.forced_eos_token_id is not None and written + 1 == config.max_new_tokens:
        forced = config.forced_eos_token_id
    if forced is not None:
        scores[:], scores[forced] = -np.inf, 0
    return scores


def scored(token: int, logits: Array, top: int) -> Scored:
    logprobs = log_softmax(logits)
    best = likeliest(logprobs, top).tolist() if top else []
    return token, float(logprobs[token]), [(each, float(logprobs[each])) for each in best]


def choose(scores: Array, config: Decoding, random: np.random.Generator) -> int:
    if not config.do_sample:
        return int(scores.argmax())
    tokens = likeliest(scores, config.top_k if config.top_k > 0 else len(scores))
    odds = np.exp(log_softmax(scores[tokens].astype(np.float64) / config.temperature))
    odds *= (odds.cumsum() - odds < config.top_p) & (odds >= config.min_p * odds[0])
    return int(random.choice(tokens, p=odds / odds.sum()))


def likeliest(scores: Array, count: int) -> Array:
    """The tokens with the highest scores, best first."""
    tokens = np.argpartition(-scores, min(count, len(scores) - 1))[:count]
    return tokens[np.argsort(-scores[tokens])]


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max()
    logprobs: Array = shifted - np.log(np.exp(shifted).sum())
    return logprobs
