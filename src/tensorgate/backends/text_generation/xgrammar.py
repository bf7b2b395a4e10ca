"""Holds a model on OpenVINO GenAI to a grammar, which XGrammar takes as a structural tag."""

import re
import threading
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any

import msgspec
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai

from tensorgate.backends.text_generation.grammars import Calls, CallSyntax, Grammar
from tensorgate.core.tasks.generation import Json
from tensorgate.errors import InvalidArgument

_SOURCE_LINE = re.compile(r"^.*(?:\.cc|\.cpp|\.h):\d+:\s*(?:Check failed: .*? is false: )?", re.DOTALL)
_ARGUMENTS = {"json": "json_schema", "xml": "qwen_xml_parameter"}


class GrammarCompiler:
    """Compiles a grammar apart from the engine, where a failure would wreck the step of every request.

    GenAI has no call that only compiles, so this generates one token from a model that computes nothing.
    That runs without the interpreter's lock, and leaves the grammar in the tokenizer's cache.
    """

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._pipeline: Any = None
        self._lock = threading.Lock()
        self.busy_since: float | None = None

    def checked(self, grammar: Grammar) -> Any:
        """A `StructuredOutputConfig` that is known to compile. Blocks."""
        structure = genai.StructuredOutputConfig(structural_tags_config=structural_tag(grammar))
        with self._lock:
            self._pipeline = self._pipeline or _idle_pipeline(self._tokenizer, self._vocabulary)
            config = genai.GenerationConfig(max_new_tokens=1, structured_output_config=structure)
            self.busy_since = monotonic()
            try:
                self._pipeline.generate(ov.Tensor(np.zeros((1, 1), np.int64)), config)
            except RuntimeError as error:
                self._pipeline = None
                reason = _SOURCE_LINE.sub("", str(error)).strip()[:300]
                raise InvalidArgument(f"the schema cannot be turned into a grammar: {reason}") from None
            finally:
                self.busy_since = None
        return structure


def _idle_pipeline(tokenizer: Any, vocabulary: int) -> Any:
    inputs = [ops.parameter([-1, -1], np.int64, name=name) for name in ("input_ids", "attention_mask")]
    inputs.append(ops.parameter([-1], np.int32, name="beam_idx"))
    logits = ops.broadcast(ops.convert(ops.unsqueeze(inputs[0], 2), np.float32), [1, 1, vocabulary])
    logits.output(0).set_names({"logits"})
    with TemporaryDirectory() as folder:
        ov.save_model(ov.Model([logits], inputs), Path(folder, "openvino_model.xml"), compress_to_fp16=False)
        settings = {"ATTENTION_BACKEND": "SDPA", "INFERENCE_NUM_THREADS": 1, "ENABLE_MMAP": False}
        return genai.LLMPipeline(folder, tokenizer, "CPU", **settings)


def structural_tag(grammar: Grammar) -> str:
    answer, calls = grammar.answer, grammar.calls and _calls(grammar.calls)
    either = {"type": "or", "elements": [answer, calls]} if answer and calls else answer or calls
    return msgspec.json.encode({"type": "structural_tag", "format": either}).decode()


def _calls(calls: Calls) -> Json:
    tags, once = [_call(each) for each in calls.tools], {"stop_after_first": not calls.many}
    run = {"type": "tags_with_separator", "tags": tags, "separator": calls.separator, "at_least_one": True}
    run |= once
    if calls.before:
        tags = [run := _tag(calls.before, run, calls.after)]
    if calls.trigger is None:
        return run
    return {"type": "triggered_tags", "triggers": [calls.trigger], "tags": tags} | once


def _call(call: CallSyntax) -> Json:
    return _tag(call.begin, {"type": _ARGUMENTS[call.arguments], "json_schema": call.schema}, call.end)


def _tag(begin: str, content: Json, end: str) -> Json:
    return {"type": "tag", "begin": begin, "content": content, "end": end}
