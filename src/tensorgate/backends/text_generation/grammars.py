"""Checks the JSON schemas of a request, makes one grammar of them, and tries that before the engine does."""

import json
import re
import threading
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any

import msgspec
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai
from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators

from tensorgate.backends.text_generation.tools import Schemas
from tensorgate.core.tasks.generation import Chat, GenerateRequest, Json, Piece, ToolCall
from tensorgate.errors import InvalidArgument, brief

MAX_GRAMMAR_BYTES = 2**18
MAX_DEPTH = 64
MAX_LENGTH = 100_000
"""For a string's `minLength` and `maxLength`, with which the time to compile grows."""

_NOT_CHECKED = ("pattern", "$schema", "$id", "$dynamicRef")
"""A client's pattern could hold up Python for ever, and the others could lead to other documents."""
_SOURCE_LINE = re.compile(r"^.*(?:\.cc|\.cpp|\.h):\d+:\s*(?:Check failed: .*? is false: )?", re.DOTALL)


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

    def checked(self, structural_tag: str) -> Any:
        """A `StructuredOutputConfig` that is known to compile. Blocks."""
        structure = genai.StructuredOutputConfig(structural_tags_config=structural_tag)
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


def structural_tag(answer: Json | None, calls: Json | None, tools: Schemas) -> str:
    """The grammar of a text that fits `answer`, or else is `calls` to `tools`."""
    either = {"type": "or", "elements": [answer, calls]} if answer and calls else answer or calls
    _check_limits(either, 0)
    text = msgspec.json.encode({"type": "structural_tag", "format": either})
    if len(text) > MAX_GRAMMAR_BYTES:
        raise InvalidArgument(f"the schemas have {len(text)} bytes; the limit is {MAX_GRAMMAR_BYTES}")
    if answer and isinstance(schema := answer.get("json_schema"), dict):
        _check_schema(schema, "the response format")
    for name, parameters in tools.items():
        _check_schema(parameters, f"the `parameters` of tool {name!r}")
    return text.decode()


class StrictCheck:
    """Validates what was written under `strict: true`, since XGrammar enforces only a part of JSON Schema.

    `see` is given a request's pieces before they are sent, and raises at an answer or call that does not fit.
    """

    def __init__(self, request: GenerateRequest) -> None:
        self._answer = request.grammar.get("json_schema") if request.strict and request.grammar else None
        tools = request.prompts.tools if isinstance(request.prompts, Chat) else []
        self._tools = {tool["name"]: tool.get("parameters", {}) for tool in tools if tool.get("strict")}
        self._texts: defaultdict[int, list[str]] = defaultdict(list)
        self.wanted = bool(self._answer or self._tools)
        if self.wanted and (request.echo or request.keep_special_tokens):
            raise InvalidArgument("strict: true cannot be used with echo or skip_special_tokens: false")
        if self.wanted and b'"patternProperties":{"' in msgspec.json.encode([self._answer, self._tools]):
            raise InvalidArgument("strict: true cannot be used with patternProperties")

    def see(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            for part in piece.parts:
                if isinstance(part, ToolCall):
                    _validate(part.arguments, self._tools.get(part.name, {}))
                else:
                    self._texts[piece.choice].append(part.text)
            if self._answer and piece.finish == "stop":
                _validate("".join(self._texts[piece.choice]), self._answer)


def _validate(text: str, schema: Json) -> None:
    def checked(value: Json) -> Json:
        return {
            key: each for key, each in value.items() if not (key in _NOT_CHECKED and isinstance(each, str))
        }

    try:
        Draft202012Validator(json.loads(json.dumps(schema), object_hook=checked)).validate(json.loads(text))
    except Exception as error:
        reason = f"{error.json_path}: {error.message}" if isinstance(error, ValidationError) else str(error)
        raise InvalidArgument(
            f"strict: true could not be kept: the answer breaks its schema ({reason[:200]}); "
            "state the rule in the prompt, or remove it from the schema"
        ) from None


def _check_schema(schema: Json, owner: str) -> None:
    try:
        # Formats stay unchecked, since a `pattern` need not be one that Python can compile.
        dialect: Any = validators.validator_for(schema, Draft202012Validator)
        dialect.check_schema(schema, format_checker=None)
    except SchemaError as error:
        raise InvalidArgument(
            f"{owner} is not a valid JSON schema: {error.json_path}: {error.message[:200]}"
        ) from None
    except (TypeError, AttributeError):
        raise InvalidArgument(f"{owner} is not a valid JSON schema: its $schema must be a URL") from None


def _check_limits(value: Any, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidArgument(f"a schema is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        # XGrammar would let such a reference match anything.
        if isinstance(target := value.get("$ref"), str) and target != "#" and not target.startswith("#/"):
            raise InvalidArgument(
                f"a schema refers to {brief(target)}; put that under $defs, and use '#/$defs/NAME'"
            )
        for key in ("minLength", "maxLength"):
            if isinstance(length := value.get(key), int | float) and length > MAX_LENGTH:
                raise InvalidArgument(f"a schema has a {key} of {length}; the limit is {MAX_LENGTH}")
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            _check_limits(child, depth + 1)
