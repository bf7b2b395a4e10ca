"""Checks the JSON schemas of a request, makes one grammar of them, and tries that before the engine does."""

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
from jsonschema import Draft202012Validator, SchemaError, validators

from tensorgate.backends.text_generation.tools import Schemas
from tensorgate.core.tasks.generation import Json
from tensorgate.errors import InvalidArgument, brief

MAX_GRAMMAR_BYTES = 2**18
MAX_DEPTH = 64
MAX_LENGTH = 100_000
"""For a string's `minLength` and `maxLength`, with which the time to compile grows."""

_UNENFORCED = (
    *("multipleOf", "uniqueItems", "contains", "not", "if"),
    *("dependentRequired", "dependentSchemas", "dependencies"),
)
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NOT_SCHEMAS = ("enum", "const", "default", "examples")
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


def check_strict(schema: Any) -> None:
    """Refuse the keywords that XGrammar would pass over."""
    if isinstance(schema, dict):
        found = [key for key in _UNENFORCED if schema.get(key, False) is not False]
        if found := found + ["allOf"] * (isinstance(parts := schema.get("allOf"), list) and len(parts) > 1):
            raise InvalidArgument(
                f"strict: true cannot be kept, since {found[0]} cannot be enforced; remove one"
            )
        for key, value in schema.items():
            if key not in _NOT_SCHEMAS:
                check_strict(list(value.values()) if key in _BY_NAME and isinstance(value, dict) else value)
    elif isinstance(schema, list):
        for each in schema:
            check_strict(each)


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
