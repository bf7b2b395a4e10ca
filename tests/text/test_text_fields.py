"""Every field that OpenAI publishes for text is obeyed, refused by name, or known to change no answer."""

import json

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from tensorgate.protocols.openai.chat import ChatRequest
from tensorgate.protocols.openai.completions import CompletionRequest
from tensorgate.protocols.openai.responses import ResponseRequest
from tests.support.server import serve

HI = {"role": "user", "content": "Hi"}
BODIES = {
    "chat/completions": {"messages": [HI]},
    "completions": {"prompt": "Hi"},
    "responses": {"input": "Hi"},
}
CHANGE_NO_ANSWER = {
    *("user", "safety_identifier", "metadata", "store", "storage_routing", "service_tier", "access_programs"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction", "image"),
}


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    """A body is read before its model is looked for, so one that passes gets a 404."""
    with serve(tmp_path_factory.mktemp("empty")) as server:

        def post(route, fields, encoding="utf-8"):
            body = json.dumps({"model": "absent"} | BODIES[route] | fields).encode(encoding)
            return server.http.post(f"/v1/{route}", content=body)

        yield post


@pytest.mark.parametrize(
    ("published", "ours"),
    [
        (chat_create_params.CompletionCreateParamsBase, ChatRequest),
        (completion_create_params.CompletionCreateParamsBase, CompletionRequest),
        (response_create_params.ResponseCreateParamsBase, ResponseRequest),
    ],
)
def test_no_published_field_is_overlooked(published, ours):
    assert published.__annotations__.keys() - set(ours.__struct_encode_fields__) <= CHANGE_NO_ANSWER


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        *(
            (route, {name: value}, name)
            for route, each in {
                "chat/completions": {
                    "function_call": {"name": "f"},
                    "verbosity": "low",
                    "audio": {"voice": "ash"},
                    "modalities": ["audio"],
                    "web_search_options": {},
                    "moderation": {"model": "m"},
                    "echo": True,
                    "guided_choice": ["a"],
                    "documents": [{}],
                    "add_generation_prompt": False,
                    "continue_final_message": True,
                    "prompt_logprobs": 0,
                },
                "completions": {
                    "suffix": "!",
                    "tools": [{}],
                    "add_special_tokens": False,
                    "bad_words": ["a"],
                },
                "responses": {
                    "include": ["reasoning.encrypted_content"],
                    "truncation": "auto",
                    "prompt": {"id": "p"},
                    "background": True,
                    "conversation": "c",
                    "max_tool_calls": 1,
                    "context_management": [{"type": "compaction"}],
                    "max_tokens": 5,
                },
            }.items()
            for name, value in each.items()
        ),
        ("chat/completions", {"functions": [{"name": "f"}], "tools": [{"name": "g"}]}, "functions"),
        ("completions", {"logit_bias": {"5": 101}}, "logit_bias[...]"),
        ("responses", {"functions": [{"name": "f"}]}, "functions"),
        ("chat/completions", {"messages": [HI | {"audio": {"id": "a"}}]}, "messages[0].audio"),
        ("chat/completions", {"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ("responses", {"text": {"verbosity": "low"}}, "text.verbosity"),
        ("responses", {"reasoning": {"summary": "concise"}}, "reasoning.summary"),
        ("responses", {"tools": [{"name": "f", "defer_loading": True}]}, "tools[0].defer_loading"),
        (
            "responses",
            {"input": [{"type": "reasoning", "encrypted_content": "x"}]},
            "input[0].encrypted_content",
        ),
        ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "input"),
        ("responses", {"tools": [{"name": "f"}], "top_logprobs": 2}, "tools"),
    ],
)
def test_a_field_that_is_not_obeyed_is_refused_by_name(post, route, fields, param):
    reply = post(route, fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("route", BODIES)
def test_values_that_ask_for_nothing_pass_in_any_encoding(post, route, encoding):
    fields = {"functions": [], "logit_bias": {}, "audio": None, "modalities": ["text"], "top_logprobs": 0}
    fields |= {"include": [], "truncation": "disabled", "background": False, "user": "u", "store": True}
    assert post(route, fields, encoding).json()["error"]["code"] == "model_not_found"
