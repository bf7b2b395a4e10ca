"""Builds a response's output, and the events that tell a client of each step."""

import itertools
import time
from typing import Any, NamedTuple

from tensorgate.core.tasks.generation import Finish, Json, Text, Token, ToolCall, Update
from tensorgate.errors import Error
from tensorgate.protocols.openai.calls import error_object, event
from tensorgate.protocols.openai.text_replies import joined, logprobs, new_call_id


class _Kind(NamedTuple):
    """How an item of running text is spelled."""

    prefix: str
    item: Json
    field: str
    """The item's list of parts."""
    part: Json
    part_event: str
    text_event: str
    has_logprobs: bool


_KINDS = {
    "content": _Kind(
        "msg_",
        {"type": "message", "role": "assistant"},
        "content",
        {"type": "output_text", "annotations": []},
        "content_part",
        "output_text",
        has_logprobs=True,
    ),
    "reasoning": _Kind(
        "rs_",
        {"type": "reasoning"},
        "summary",
        {"type": "summary_text"},
        "reasoning_summary_part",
        "reasoning_summary_text",
        has_logprobs=False,
    ),
}


class ResponseWriter:
    """Turns a model's updates into the events of a response stream, and builds the response as it goes.

    `response` is whole once every update is written, so a plain reply equals a streamed one.
    """

    def __init__(self, response: Json) -> None:
        self.response = response
        self._output: list[Json] = response["output"]
        self._numbers = itertools.count()
        self._events: list[bytes] = []
        self._open: _Kind | None = None
        self._text: list[str] = []
        self._logprobs: list[Json] = []
        self._tokens: list[Token] = []
        """Those that no text has claimed yet."""

    def write(self, update: Update) -> bytes:
        if not update.pieces:
            self._tell("created", response=self.response)
            self._tell("in_progress", response=self.response)
        for piece in update.pieces:
            self._tokens += piece.tokens
            for part in joined(piece.parts):
                if isinstance(part, Text):
                    self._add_text(_KINDS[part.kind], part.text)
                else:
                    self._add_call(part)
            if piece.finish:
                self._finish(piece.finish, update)
        return self._flush()

    def conclude(self) -> bytes:
        """The last event. It is apart, since a client may build on the response as soon as it sees this."""
        self._tell(self.response["status"], response=self.response)
        return self._flush()

    def fail(self, error: Error) -> bytes:
        failure = {"code": "server_error", "message": error_object(error)["message"]}
        self._close("incomplete")
        self.response.update(status="failed", error=failure)
        self._tell("failed", response=self.response)
        return self._flush()

    def _add_text(self, kind: _Kind, text: str) -> None:
        if is_first := kind is not self._open:
            self._begin({"id": self._new_id(kind.prefix), **kind.item, kind.field: []})
            self._open = kind
            self._tell(f"{kind.part_event}.added", **self._place(), part=kind.part | self._written(kind))
        self._text.append(text)
        delta: Json = {"delta": text}
        if kind.has_logprobs:
            delta["logprobs"] = logprobs(_spelling(text, self._tokens) if is_first else self._tokens)
            self._logprobs += delta["logprobs"]
            self._tokens = []
        self._tell(f"{kind.text_event}.delta", **self._place(), **delta)

    def _written(self, kind: _Kind) -> Json:
        return {"text": "".join(self._text)} | ({"logprobs": self._logprobs} if kind.has_logprobs else {})

    def _add_call(self, call: ToolCall) -> None:
        item = {
            "id": self._new_id("fc_"),
            "type": "function_call",
            "call_id": new_call_id(),
            "name": call.name,
        }
        self._begin(item | {"arguments": ""})
        self._tell("function_call_arguments.delta", **self._place(), delta=call.arguments)
        self._tell("function_call_arguments.done", **self._place(), **call._asdict())
        self._end(status="completed", arguments=call.arguments)

    def _finish(self, reason: Finish, update: Update) -> None:
        status = "incomplete" if reason == "length" else "completed"
        self._close(status)
        self.response["status"] = status
        if reason == "length":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self.response["completed_at"] = int(time.time())
        self.response["usage"] = {
            "input_tokens": update.prompt_tokens,
            "input_tokens_details": {"cached_tokens": update.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": update.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": update.reasoning_tokens},
            "total_tokens": update.prompt_tokens + update.generated_tokens,
        }

    def _new_id(self, prefix: str) -> str:
        """It holds the response's own, by which an `item_reference` finds it."""
        return f"{prefix}{self.response['id'].removeprefix('resp_')}{len(self._output):02x}"

    def _begin(self, item: Json) -> None:
        self._close("completed")
        self._output.append(item | {"status": "in_progress"})
        self._tell("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close(self, status: str) -> None:
        if kind := self._open:
            part = kind.part | (written := self._written(kind))
            self._tell(f"{kind.text_event}.done", **self._place(), **written)
            self._tell(f"{kind.part_event}.done", **self._place(), part=part)
            self._end(status=status, **{kind.field: [part]})
            self._open, self._text, self._logprobs = None, [], []

    def _end(self, **fields: Any) -> None:
        self._output[-1].update(fields)
        self._tell("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _place(self) -> Json:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return place | {f"{self._open.field}_index": 0} if self._open else place

    def _tell(self, what: str, /, **fields: Any) -> None:
        document = {"type": f"response.{what}", "sequence_number": next(self._numbers), **fields}
        self._events.append(b"event: response.%b\n%b" % (what.encode(), event(document)))

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _spelling(text: str, tokens: list[Token]) -> list[Token]:
    """The tokens of the text with which a message opens, without the reasoning and the markers around it."""
    start = b"".join(token.data for token in tokens).rfind(text.rstrip("\ufffd").encode())
    if start < 0:
        return tokens
    stop, ends = start + len(text.encode()), itertools.accumulate(len(token.data) for token in tokens)
    return [each for each, end in zip(tokens, ends, strict=True) if start < end < stop + len(each.data)]
