"""The items of a response's input, and the messages that they make."""

from collections.abc import Iterable
from typing import Any

from tensorgate.core.tasks.generation import Json
from tensorgate.errors import brief
from tensorgate.protocols.openai.calls import BadField, Fields, unsupported
from tensorgate.protocols.openai.text_requests import Content, content_of, text_of


class Item(Fields, frozen=True):
    """One entry of a request's input. Which fields count depends on its type."""

    type: str = "message"
    id: str | None = None
    role: str | None = None
    content: Content = None
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: Content = None
    summary: Content = None
    namespace: Any = unsupported()
    encrypted_content: Any = unsupported("send reasoning as text")

    @property
    def is_reference(self) -> bool:
        """Whether it only names a stored item. Such an entry may leave out its type."""
        return self.type == "item_reference" or (self.type == "message" and not self.role and bool(self.id))

    @property
    def body(self) -> Content:
        """The content that counts."""
        if self.type == "reasoning":
            return self.content or self.summary
        return {"message": self.content, "function_call_output": self.output}.get(self.type)


def messages_of(items: Iterable[Item]) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items here, and one message to a template."""
    messages: list[Json] = []

    def assistant_turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for item in items:
        match item.type:
            case "message" if item.role == "assistant":
                assistant_turn()["content"].append(text_of(item.body, "input"))
            case "message" if item.role:
                messages.append({"role": item.role, "content": content_of(item.body, "input")})
            case "reasoning":
                assistant_turn()["reasoning_content"] = text_of(item.body, "input")
            case "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                assistant_turn().setdefault("tool_calls", []).append(call)
            case "function_call_output":
                output = content_of(item.body, "input")
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
            case _:
                raise BadField(
                    f"an item has the type {brief(item.type)}; expected a message with a role, "
                    "reasoning, a function_call, a function_call_output or an item_reference",
                    "input",
                )
    for message in messages:
        if message["role"] == "assistant":
            message["content"] = "\n".join(filter(None, message["content"]))
    return messages


def listed(item: Item) -> Json:
    """An item as `input_items` shows it, which is without its pictures' files. `Item` reads it back."""
    head, parts = {"type": item.type, "status": "completed"}, list[Json]()
    for part in [item.body] if isinstance(item.body, str) else item.body or ():
        text = part if isinstance(part, str) else part.text or part.refusal or ""
        if not isinstance(part, str) and part.is_picture:
            parts.append({"type": "input_image", "detail": "auto"})
        elif item.type == "reasoning":
            parts.append({"type": "summary_text", "text": text})
        elif item.role == "assistant":
            parts.append({"type": "output_text", "text": text, "annotations": [], "logprobs": []})
        else:
            parts.append({"type": "input_text", "text": text})
    match item.type:
        case "message":
            return head | {"role": item.role, "content": parts}
        case "reasoning":
            return head | {"summary": parts}
        case "function_call":
            return head | {"call_id": item.call_id, "name": item.name, "arguments": item.arguments}
    return head | {"call_id": item.call_id, "output": item.output if isinstance(item.output, str) else parts}
