"""Responses: their logprobs, and continuing, reading and deleting stored ones, on any worker."""

import asyncio

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseItem

from tensorgate.core.expiring import MAX_AGE_S, ExpiringStore
from tensorgate.core.tasks.generation import Piece, Text, Token, Update
from tensorgate.protocols.openai.response_events import ResponseWriter
from tests.support.hub_models import FIRST_PULL_S
from tests.support.language import openai_client, write_llm_graph
from tests.support.server import serve

ITEM = pydantic.TypeAdapter(ResponseItem)
NAME, QUESTION = {"role": "user", "content": "My name is Ada."}, {"role": "user", "content": "And who am I?"}


def on_a_model(test):
    return pytest.mark.system(pytest.mark.timeout(FIRST_PULL_S)(test))


def respond(api, given, **options):
    return api.responses.create(model="chat", input=given, temperature=0, max_output_tokens=4, **options)


@on_a_model
def test_a_response_has_the_logprobs_of_a_chat_whole_and_streamed(api):
    options = {"top_logprobs": 2, "include": ["message.output_text.logprobs"]}
    whole = Response.model_validate(respond(api, [NAME], **options).to_dict(), strict=True)
    *events, last = respond(api, [NAME], stream=True, **options)
    streamed = [each for event in events if event.type.endswith("text.delta") for each in event.logprobs]
    chat = api.chat.completions.create(
        model="chat", messages=[NAME], temperature=0, max_tokens=4, logprobs=True, top_logprobs=2
    )
    wanted = chat.choices[0].to_dict()["logprobs"]["content"]
    for found in (*(each.output[0].content[0].logprobs for each in (whole, last.response)), streamed):
        assert [each.to_dict() for each in found] == wanted


def test_the_logprobs_of_a_text_leave_out_the_reasoning_before_it():
    tokens = [Token(data, -1) for data in (b"<think>", b"Hi", b"</think>", b"\n", b"H", b"i")]
    writer = ResponseWriter({"id": "resp_0", "output": []})
    writer.write(Update([Piece(0, [Text("reasoning", "Hi"), Text("content", "Hi")], tokens, "stop")], 1, 6))
    assert [each["token"] for each in writer.response["output"][1]["content"][0]["logprobs"]] == ["H", "i"]


@on_a_model
def test_a_continued_response_is_the_whole_conversation_without_its_instructions(api):
    first = respond(api, [NAME], instructions="Be brief.")
    whole = respond(api, [NAME, *(item.to_dict() for item in first.output), QUESTION])
    referred = respond(api, [NAME, {"type": "item_reference", "id": first.output[0].id}, QUESTION])
    second = respond(api, [QUESTION], previous_response_id=first.id)
    assert len({(each.output_text, each.usage.input_tokens) for each in (whole, referred, second)}) == 1
    assert (second.previous_response_id, api.responses.retrieve(second.id)) == (first.id, second)

    with pytest.raises(openai.BadRequestError, match="referred to more than once"):
        respond(api, [{"id": first.output[0].id}] * 2)
    gone = [{"id": f"msg_{'f' * 30}{number:02}00"} for number in range(50)]
    with pytest.raises(openai.BadRequestError, match=f"{gone[0]['id']}.* is not stored"):
        respond(api, [{"id": first.output[0].id}, *gone])

    api.responses.delete(first.id)
    items = list(api.responses.input_items.list(second.id, order="asc", limit=2))
    texts = [ITEM.validate_python(item.to_dict(), strict=True).content[0].text for item in items]
    assert texts == [NAME["content"], first.output_text, QUESTION["content"]]
    assert list(api.responses.input_items.list(second.id)) == items[::-1]


@on_a_model
def test_a_response_that_is_deleted_or_not_stored_is_not_found(api):
    unstored, deleted = respond(api, "Hi", store=False), respond(api, "Hi")
    api.responses.delete(deleted.id)
    for key in (unstored.id, deleted.id):
        for call in (api.responses.retrieve, api.responses.delete):
            with pytest.raises(openai.NotFoundError, match="no stored response"):
                call(key)
        with pytest.raises(openai.BadRequestError) as refused:
            respond(api, "Hi", previous_response_id=key)
        assert refused.value.code == "previous_response_not_found"


@on_a_model
def test_any_worker_finds_a_response(smollm, tmp_path):
    write_llm_graph(tmp_path / "chat", smollm)
    with serve(tmp_path, "--workers", 2) as server, openai_client(server) as api:
        anew = api.with_options(default_headers={"connection": "close"})  # each may reach either worker
        *_, last = respond(anew, [NAME], stream=True)
        assert {anew.responses.retrieve(last.response.id).id for _ in range(20)} == {last.response.id}
        second = respond(anew, [QUESTION], previous_response_id=last.response.id)
        assert second.usage.input_tokens > last.response.usage.total_tokens


@given(st.lists(st.tuples(st.integers(0, 60), st.sampled_from([0, 0, 0, MAX_AGE_S / 2])), max_size=20))
def test_the_store_keeps_the_newest_entries_that_fit_its_bounds(steps):
    async def check():
        now, kept = 0, []
        store = ExpiringStore(4, 100, lambda: now)
        for key, (size, pause) in enumerate(steps):
            assert await store.put(str(key), bytes(size)) == (size <= 50)
            kept += [(key, size, now)] * (size <= 50)
            now += pause
            while kept and (len(kept) > 4 or sum(e[1] for e in kept) > 100 or now - kept[0][2] >= MAX_AGE_S):
                del kept[0]
            found = [each for each in range(key + 1) if await store.get(str(each)) is not None]
            assert found == [entry[0] for entry in kept]

    asyncio.run(check())
