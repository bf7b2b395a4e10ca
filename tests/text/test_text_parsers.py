"""Tool calls, reasoning, stop strings and characters, however the stream is cut."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.backends.huggingface.vocabulary import Spelling
from tensorgate.backends.text_generation.choice import Choice
from tensorgate.backends.text_generation.parsing import REASONING, Parser, choose_parsers
from tensorgate.backends.text_generation.tools import FORMATS, GENERIC
from tensorgate.config.generative import TextOptions
from tensorgate.core.tasks.generation import GenerateRequest, Piece, Text, ToolCall, Update
from tensorgate.errors import ConfigError
from tensorgate.protocols.openai.response_events import ResponseWriter
from tensorgate.protocols.openai.text_replies import joined

FORMATS = FORMATS | {"generic": GENERIC}
SCHEMAS = {
    "f": {"properties": {"s": {"type": "string"}, "o": {"anyOf": [{"type": "string"}, {"type": "null"}]}}},
    "g": {},
}
F, G = ToolCall("f", '{"s":"é }"}'), ToolCall("g", "{}")
JSON_F, JSON_G = '{"name": "f", "arguments": {"s": "é }"}}', '{"name": "g"}'


def content(text):
    return Text("content", text)


def parse(pieces, name=None, thinking="never"):
    parser = Parser(thinking, FORMATS.get(name), SCHEMAS, REASONING.get(name, REASONING["qwen3"]))
    return list(
        joined([part for piece in pieces for part in parser.feed(piece)] + parser.feed("", last=True))
    )


def cut(text, places):
    edges = [0, *sorted(place % (len(text) + 1) for place in places), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(edges)]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "hermes3",
            f"Wait.\n<tool_call>\n{JSON_F}\n</tool_call>\n<tool_call>{JSON_G}",
            [content("Wait.\n"), F, G],
        ),
        ("hermes3", f"\n<tool_call>{JSON_G}</tool_call>\nDone <tool", [G, content("Done <tool")]),
        ("llama3", JSON_F.replace("arguments", "parameters") + "; " + JSON_G, [F, G]),
        ("llama3", f"So<|python_tag|>{JSON_G}", [content("So"), G]),
        ("mistral", f"[TOOL_CALLS] [{JSON_F}, {JSON_G}]", [F, G]),
        ("mistral", f" [{JSON_G}]", [G]),
        ("phi4", f"Use functools. functools[{JSON_F}]", [content("Use functools. "), F]),
        ("phi4", 'functools[{"name": "g", "arguments": "{}"}]', [G]),
        ("qwen3coder", "<function=g></function>", [G]),
        ("generic", 'So {"a": 1}\n{"tool_call": "g", "arguments": {}}', [content('So {"a": 1}\n'), G]),
        ("devstral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"s": "é }"}[TOOL_CALLS]g[ARGS]{}', [F, G]),
        (
            "lfm2",
            r"""<|tool_call_start|>[a-b.c(from="\ud83e\udd9c", t=(1, 2e3)), g()]<|tool_call_end|>Wait.""",
            [ToolCall("a-b.c", '{"from":"🦜","t":[1,2000.0]}'), G, content("Wait.")],
        ),
        (
            "qwen3coder",
            "<tool_call>\n<function=f>\n<parameter=s>\n 42\n</parameter>\n<parameter=n>\n42\n</parameter>\n"
            "<parameter=b>True</parameter><parameter=o>null</parameter><parameter=l>[1]</parameter>"
            "<parameter=t>a b</parameter>\n</function>\n</tool_call>",
            [ToolCall("f", '{"s":" 42","n":42,"b":true,"o":null,"l":[1],"t":"a b"}')],
        ),
    ],
)
def test_each_format_is_read_whole_and_letter_by_letter(name, text, expected):
    assert parse([text], name) == parse(text, name) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes3", '<tool_call>{"name": "f", "arguments": {"s": "cut sh'),
        ("hermes3", ' <tool_call> {"name": f}</tool_call> and on'),
        ("hermes3", "<tool_call>" + '{"a":' * 50_000 + "1" + "}" * 50_000),
        ("llama3", '{"name": "Ada", "age": 36}'),
        ("generic", '{"tool_call": 1} {"name": "g"} {"tool_call": "g", "argu'),
        ("lfm2", "<|tool_call_start|>[f(s=" + "[" * 5000 + ")]<|tool_call_end|>"),
        ("lfm2", "<|tool_call_start|>[f(s=open('x'))]<|tool_call_end|>"),
        ("gemma4", "<|tool_call>call:f{n:1e999}<tool_call|>"),
        ("mistral", "[1] says [TOOL_CALLS][]"),
        ("qwen3coder", "<tool_call>\n<function=f>\n<parameter=s>cut sh"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_not_a_call_stays_content(name, text):
    assert parse([text], name) == parse(text, name) == [content(text)]


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("maybe", "\n<think>Hm</think>\n\nYes", [Text("reasoning", "Hm"), content("Yes")]),
        ("begun", f"Hm <tool_call></think><tool_call>{JSON_G}", [Text("reasoning", "Hm <tool_call>"), G]),
        ("maybe", "<think>Hm</thi", [Text("reasoning", "Hm</thi")]),
        ("maybe", " A <think> tag", [content(" A <think> tag")]),
    ],
)
def test_reasoning_comes_before_content_and_calls(thinking, text, expected):
    assert parse([text], "hermes3", thinking) == parse(text, "hermes3", thinking) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>So<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}",
        ),
        (
            "onyx",
            " to=self<|message|>Hm<|eom|><|start|>assistant to=user<|message|>So<|eom|>"
            "<|start|>assistant to=g"
            '<|message|><atem:function_calls><atem:invoke name="g"></atem:invoke></atem:function_calls>',
        ),
    ],
)
def test_channels_tell_reasoning_content_and_calls_apart(name, text):
    assert (
        parse([text], name, "begun")
        == parse(text, name, "begun")
        == [Text("reasoning", "Hm"), content("So"), G]
    )


FRAGMENTS = [
    *(each.marker for each in FORMATS.values()),
    *("</tool_call>", "<think>", "</think>", "<function=f>", "</function>", "<parameter=s>", "</parameter>"),
    *(token for each in (*FORMATS.values(), *REASONING.values()) for token in each.tokens),
    *("f[ARGS]{}", "call:g{}", "[g()]", 'g">', " to=self", "analysis", '"g"}'),
    *(JSON_F, JSON_G, f"[{JSON_G}]", "<tool", "func", *'{}[]"\\;, \n<a'),
]
PLACES = st.lists(st.integers(0, 999), max_size=30)


@pytest.mark.parametrize("name", [None, *FORMATS])
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=25), PLACES, st.sampled_from(["never", "maybe", "begun"])
)
def test_any_cutting_of_any_text_gives_the_whole_answer(name, fragments, places, thinking):
    text = "".join(fragments)
    whole = parse([text], name, thinking)
    assert parse(cut(text, places), name, thinking) == parse(text, name, thinking) == whole
    if thinking == "never" and not any(isinstance(part, ToolCall) for part in whole):
        assert "".join(part.text for part in whole) == text


@given(
    st.dictionaries(st.text(), st.sampled_from(FRAGMENTS) | st.text() | st.integers(-(2**62), 2**62)), PLACES
)
def test_arguments_survive_whatever_they_hold(arguments, places):
    text = f"<tool_call>{json.dumps({'name': 'f', 'arguments': arguments})}</tool_call>"
    [call] = parse(cut(text, places), "hermes3")
    assert json.loads(call.arguments) == arguments


LETTERS = "ab é🦜"


@given(
    st.text(LETTERS, max_size=30),
    st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3),
    PLACES,
    st.booleans(),
)
def test_tokens_cut_anywhere_split_no_character_and_leak_no_stop_string(text, stops, places, keep):
    tokens = cut(text.encode(), places)
    job = GenerateRequest(prompts=["x"], stop=tuple(stops), keep_stop=keep)
    choice, pieces = Choice(0, job, lambda token, _: Spelling(tokens[token], False), Parser()), []
    for token in range(len(tokens)):
        choice.add(token, 0.0)
        pieces.append(choice.take())
    choice.end("length")
    pieces = [piece for piece in [*pieces, choice.take()] if piece]

    hits = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    expected = text[: min(hits)[0 if keep else 1]] if hits else text
    assert "".join(part.text for piece in pieces for part in piece.parts) == expected
    assert [piece.finish for piece in pieces if piece.finish] == ["stop" if hits else "length"]


def test_a_marker_that_is_a_special_token_reaches_its_parser():
    spellings = [Spelling(b"<s>", True), Spelling(b"[TOOL_CALLS]", True), Spelling(b'[{"name": "h"}]', False)]
    choice = Choice(
        0,
        GenerateRequest(prompts=["x"]),
        lambda token, _: spellings[token],
        Parser("never", FORMATS["mistral"]),
    )
    for token in range(3):
        choice.add(token, 0.0)
    choice.end("stop")
    assert choice.take() == Piece(0, [ToolCall("h", "{}")], [], "tool_calls")


def test_a_response_keeps_reasoning_text_and_calls_as_items_in_order():
    writer = ResponseWriter({"id": "resp_1", "output": []})
    for part in [Text("reasoning", "H"), Text("reasoning", "m"), content("So"), G]:
        writer.write(Update([Piece(0, [part], [], None)], 1, 1))
    writer.write(Update([Piece(0, [], [], "tool_calls")], 1, 1))
    thought, message, call = writer.response["output"]
    assert thought["summary"] == [{"type": "summary_text", "text": "Hm"}]
    assert (message["content"][0]["text"], call["name"], call["arguments"]) == ("So", "g", "{}")
    assert {item["status"] for item in (writer.response, thought, message, call)} == {"completed"}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("<tool_call> <think>", ("hermes3", "qwen3")),
        ("<tool_call><function=x><parameter=y>", ("qwen3coder", None)),
        ("[TOOL_CALLS]", ("mistral", None)),
        ("[TOOL_CALLS][ARGS]", ("devstral", None)),
        ("<|python_tag|>", ("llama3", None)),
        ("functools", ("phi4", None)),
        ("plain", (None, None)),
    ],
)
def test_the_template_chooses_the_parsers_unless_they_are_turned_off(template, expected):
    assert choose_parsers(TextOptions(), template) == expected
    assert choose_parsers(TextOptions(tool_parser="none", reasoning_parser="none"), template) == (None, None)


@pytest.mark.parametrize("option", ["tool_parser", "reasoning_parser"])
def test_other_parsers_are_refused_by_name(option):
    with pytest.raises(ConfigError, match=f"{option} 'kimi' is not supported"):
        choose_parsers(TextOptions(**{option: "kimi"}), "")
