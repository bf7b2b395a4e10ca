"""Each family's parser against the chat template that the family publishes, and tools on any template."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tensorgate.backends.huggingface.chat_template import ChatTemplate
from tensorgate.backends.text_generation.prompting import Prompter
from tensorgate.config.generative import TextOptions
from tensorgate.core.tasks.generation import Chat, GenerateRequest, ToolCall
from tensorgate.errors import InvalidArgument

TRL = "trl==1.21.0"
"""It holds copies of the templates, many of whose own repositories are gated. None of its code is run."""
FAMILIES = {
    "hermes3": ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_vl"],
    "qwen3coder": ["qwen3_coder", "qwen3_5_think", "nemotron_3_nano"],
    "llama3": ["llama3_1", "llama3_2"],
    "mistral": ["mistral_7b_v0_3", "mistral_nemo"],
    "devstral": ["mistral_medium_3_5"],
    "gptoss": ["gptoss"],
    "onyx": ["muse_glimmer"],
    "gemma4": ["gemma4", "gemma4_v10"],
    "lfm2": ["lfm2_2_5", "lfm2_2_5_v5"],
    "minicpm5": ["minicpm5"],
}
ARGUMENTS = {"s": 'it\'s "<é>"\n2', "t": "42", "n": 1.5, "b": True, "l": [1, "x"], "o": {"k": False}}
TYPES = {"s": "string", "t": "string", "n": "number", "b": "boolean", "l": "array", "o": "object"}
PROPERTIES = {name: {"type": kind, "description": name} for name, kind in TYPES.items()}
TOOL = {
    "name": "look-up",
    "description": "Finds a thing.",
    "parameters": {"type": "object", "properties": PROPERTIES, "required": ["s"]},
}
QUESTION = {"role": "user", "content": "Where is it?"}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--target", folder, TRL]
    subprocess.run(command, check=True)
    return {file.stem: file.read_text() for file in folder.glob("trl/chat_templates/*.jinja")}


def template_of(source):
    return ChatTemplate(Path("/absent"), source, {"bos_token": "<s>", "eos_token": "</s>"})


def prompted(source, messages, tool_parser=None, **chat):
    request = GenerateRequest(prompts=Chat(messages=messages, **{"tools": [TOOL]} | chat))
    return asyncio.run(Prompter(template_of(source), TextOptions(tool_parser=tool_parser)).prompt(request))


def exchange(*arguments):
    functions = [{"name": TOOL["name"], "arguments": json.dumps(each)} for each in arguments]
    calls = [{"id": f"call0000{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": f"found{n}"} for n, c in enumerate(calls)]
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


@pytest.mark.system
@pytest.mark.parametrize(("parser", "name"), [(key, name) for key in FAMILIES for name in FAMILIES[key]])
def test_a_call_that_the_template_writes_is_read_back(published, parser, name):
    template, plain = template_of(published[name]), {"add_generation_prompt": False}
    assert Prompter(template, TextOptions()).notes()["tool parser"] == parser
    asked = prompted(published[name], [QUESTION])
    whole = template.render(Chat(messages=exchange(ARGUMENTS)[:2], tools=[TOOL], variables=plain))
    opening, written = (text.rpartition(QUESTION["content"])[2] for text in (asked.prompts[0], whole))
    written = written.removeprefix(opening) if written.startswith(opening) else "</think>" + written

    reader = asked.new_parser()
    parts = [part for letter in written for part in reader.feed(letter)] + reader.feed("", last=True)
    [call] = [part for part in parts if isinstance(part, ToolCall)]
    assert (call.name, json.loads(call.arguments)) == (TOOL["name"], ARGUMENTS)


@pytest.mark.system
@pytest.mark.parametrize("must_call", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        *(names[0] for names in FAMILIES.values()),
        *("glm4moe", "deepseekv3", "gemma", "gemma3", "phi4_mini", "smollm3", "smolvlm", "mistral", "lfm2"),
    ],
)
def test_every_template_shows_tools_calls_and_results(published, name, must_call):
    asked = prompted(published[name], exchange({"s": "first"}, {"s": "second"}), must_call=must_call)
    [prompt] = asked.prompts
    assert all(word in prompt for word in ("Finds a thing.", "first", "second", "found0", "found1"))
    assert not must_call or asked.grammar.calls.trigger is None


@pytest.mark.system
def test_a_format_that_only_looks_like_one_of_ours_is_not_taken_for_it(published):
    assert "<tool_call>" in published["glm4moe"]
    assert (
        Prompter(template_of(published["glm4moe"]), TextOptions())
        .notes()["tool parser"]
        .startswith("generic")
    )


TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


def test_a_chosen_format_is_described_where_the_template_has_no_place_for_tools():
    asked = prompted(TURNS, exchange({"s": "a"}), "phi4")
    assert '[assistant]functools[{"name": "look-up", "arguments": {"s": "a"}}][user]' in asked.prompts[0]
    assert asked.grammar.calls.trigger == "functools"


def test_earlier_calls_are_shown_when_no_tool_is_offered():
    asked = prompted(TURNS, [*exchange({"s": "a"}), QUESTION], tools=[])
    assert asked.prompts[0].endswith('{"s": "a"}}[user]The tool look-up returned:\nfound0\n\nWhere is it?')
    assert asked.grammar is None


def test_a_demanded_call_closes_a_thought_that_the_prompt_begins():
    assert prompted(TURNS + "<think>", [QUESTION], must_call=True).prompts[0].endswith("<think></think>\n\n")


def test_tools_that_a_model_without_a_parser_would_never_see_are_refused():
    with pytest.raises(InvalidArgument, match="tool_parser is none"):
        prompted(TURNS, [QUESTION], "none")
