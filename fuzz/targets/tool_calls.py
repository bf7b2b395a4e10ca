"""However a model's text is cut, it has the same parts. Each call is valid JSON, and other text is kept."""

import json
from itertools import product

from fuzz.oracles import chunks, repeated
from tensorgate.backends.text_generation.parsing import END_THINK, THINK, Parser
from tensorgate.backends.text_generation.tools import FORMATS
from tensorgate.core.tasks.generation import Part, ToolCall
from tensorgate.protocols.openai.text_replies import joined

MODES = list(product([*FORMATS, None], ["maybe", "begun", "never"]))
MAX_BYTES = 2500
"""Room to nest past the stack. Longer texts, fed a character at a time, would slow the fuzzer to a crawl."""
SCHEMAS = {"f": {"properties": {"s": {"type": ["string", "null"]}, "n": {"type": "integer"}}}}
WORDS = [
    *(each.marker.encode() for each in FORMATS.values()),
    *b'<think> </think> </tool_call> <function=f> </function> <parameter=s> </parameter> \\" \\\\'.split(),
    *b'\\ud800 1e999 NaN None "parameters": <999:[> <999:]>'.split(),
]
_CALL = '{"name": "f", "arguments": {"s": "é \\" }", "n": <3:[><3:]>}}'
SEEDS = [
    bytes([MODES.index((name, "maybe")), 0, 5]) + text.encode()
    for name, text in {
        "hermes3": f"<think>So.</think> Wait. <tool_call>\n{_CALL}\n</tool_call> Done",
        "llama3": f"{_CALL}; {_CALL}<|python_tag|>{_CALL}",
        "mistral": f"[TOOL_CALLS] [{_CALL}, {_CALL}]",
        "phi4": 'functools[{"name": "f", "arguments": "{}"}]',
        "qwen3coder": "<function=f><parameter=s>\nNone\n</parameter><parameter=n><3:[><3:]></function>",
        None: " <think>a</think>b",
    }.items()
]


def check(data: bytes) -> None:
    name, thinking = MODES[int.from_bytes(data[:1]) % len(MODES)]
    text = repeated(data[3:])[:MAX_BYTES].decode(errors="replace")

    def parse(pieces: list[str], last: str) -> list[Part]:
        parser = Parser(thinking, FORMATS.get(name), SCHEMAS)
        parts = [part for piece in pieces for part in parser.feed(piece)]
        return list(joined(parts + parser.feed(last, last=True)))

    parts = parse([], text)
    assert parse(list(chunks(text, data[1:3])), "") == parts
    calls = [part for part in parts if isinstance(part, ToolCall)]
    for call in calls:
        assert call.name
        assert call.arguments.count("[") > 500 or isinstance(json.loads(call.arguments), dict)
    if not calls:
        kept = "".join(part.text for part in parts)
        if thinking == "maybe" and text.lstrip().startswith(THINK):
            text, thinking = text.lstrip().removeprefix(THINK), "begun"
        if thinking == "begun":
            reasoning, _, content = text.partition(END_THINK)
            text = reasoning + content.lstrip()
        assert kept == text
