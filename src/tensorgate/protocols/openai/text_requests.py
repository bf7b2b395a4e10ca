"""What the three text routes read in the same way: sampling options, messages, tools and formats."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import asdict, astuple

from tensorgate.config.generative import Count
from tensorgate.core.tasks.generation import (
    Chat,
    GenerateRequest,
    Json,
    LogitBias,
    Prompt,
    Sampling,
    json_grammar,
)
from tensorgate.errors import brief
from tensorgate.protocols.openai.calls import BadField, Fields, unsupported

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_DEPTH = 200
"""Of a field that may hold any JSON. It must be pickled for the model's process, and may be echoed."""

_Stop = Annotated[str, Meta(max_length=1024)]
_ToolName = Annotated[str, Meta(pattern=r"\A[^\s<>\x00-\x1f]{1,128}\Z")]
_NoItems = Annotated[list[Any], Meta(max_length=0)]
_USE_FORMAT = "use response_format"
_OTHER_ROUTE = "it belongs to another route"
_NOT_IN_BEAM_SEARCH = {"temperature": (0, 1), "top_p": (1,), "top_k": (-1, 0), "min_p": (0,)}
_ONE_DETAIL = "a model sees every picture in its own detail, so send a smaller one"
_FULL_DETAIL = ("auto", "high", "original")
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")


class Shallow(Fields, frozen=True):
    """The base of whatever has a `Json` field, whose depth it limits."""

    def __post_init__(self) -> None:
        Fields.__post_init__(self)
        level: list[Any] = [value for value in astuple(self) if isinstance(value, dict)]
        for _ in range(MAX_DEPTH):
            children = (
                child for each in level for child in (each.values() if isinstance(each, dict) else each)
            )
            if not (level := [child for child in children if isinstance(child, dict | list)]):
                return
        raise ValueError(f"a field is nested more than {MAX_DEPTH} deep")


class StreamOptions(Fields, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: Any = unsupported("use include_usage")


class TextRequest(Sampling, Shallow, frozen=True, kw_only=True):
    """The fields that chat completions, completions and responses share. Null means absent."""

    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Count | None = None
    best_of: Count | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    response_format: Json | None = None
    logit_bias: LogitBias | _NoItems | None = None  # type: ignore[assignment]

    # OpenAI's. A route that obeys one declares it again.
    functions: Any = unsupported("use tools")
    function_call: Any = unsupported("use tool_choice", ("none", "auto"))
    audio: Any = unsupported("models here write only text")
    modalities: Any = unsupported("models here write only text", ([], ["text"]))
    verbosity: Any = unsupported("ask in the prompt", ("medium",))
    moderation: Any = unsupported()
    web_search_options: Any = unsupported(passing=())
    suffix: Any = unsupported("write the model's own infilling tokens in the prompt")
    echo: Any = unsupported(_OTHER_ROUTE)
    tools: Any = unsupported(_OTHER_ROUTE)
    logprobs: Any = unsupported(_OTHER_ROUTE)
    top_logprobs: Any = unsupported(_OTHER_ROUTE)
    max_tokens: Any = unsupported("use max_output_tokens")
    max_completion_tokens: Any = unsupported(_OTHER_ROUTE)
    max_output_tokens: Any = unsupported("use max_tokens")
    reasoning: Any = unsupported(_OTHER_ROUTE)
    reasoning_effort: Any = unsupported(_OTHER_ROUTE)

    # Those of vLLM, llama.cpp and Transformers.
    guided_json: Any = unsupported(_USE_FORMAT)
    guided_regex: Any = unsupported(_USE_FORMAT)
    guided_choice: Any = unsupported(_USE_FORMAT)
    guided_grammar: Any = unsupported(_USE_FORMAT)
    guided_whitespace_pattern: Any = unsupported()
    structured_outputs: Any = unsupported(_USE_FORMAT)
    structural_tag: Any = unsupported(_USE_FORMAT)
    json_schema: Any = unsupported(_USE_FORMAT)
    grammar: Any = unsupported(_USE_FORMAT)
    use_beam_search: Any = unsupported("use best_of")
    num_beams: Any = unsupported("use best_of", (1,))
    do_sample: Any = unsupported("use temperature", (True,))
    max_new_tokens: Any = unsupported("use max_tokens")
    repeat_penalty: Any = unsupported("use repetition_penalty", (1,))
    typical_p: Any = unsupported(passing=(1,))
    mirostat: Any = unsupported()
    early_stopping: Any = unsupported()
    diversity_penalty: Any = unsupported()
    no_repeat_ngram_size: Any = unsupported("set it in the model's generation_config.json")
    bad_words: Any = unsupported("set bad_words_ids in the model's generation_config.json")
    allowed_token_ids: Any = unsupported()
    logits_processors: Any = unsupported()
    vllm_xargs: Any = unsupported()
    prompt_embeds: Any = unsupported()
    prompt_logprobs: Any = unsupported("use echo with logprobs in completions", ())
    return_token_ids: Any = unsupported()
    return_tokens_as_token_ids: Any = unsupported()
    truncate_prompt_tokens: Any = unsupported("shorten the prompt")
    add_special_tokens: Any = unsupported("send token ids as a completion's prompt", (True,))
    chat_template: Any = unsupported("put a chat_template.jinja in the model's folder")
    documents: Any = unsupported("put them in chat_template_kwargs")
    add_generation_prompt: Any = unsupported("put it in chat_template_kwargs", (True,))
    continue_final_message: Any = unsupported("use completions")
    include_reasoning: Any = unsupported(passing=(True,))

    def generate_request(
        self, prompts: Chat | list[Prompt], response_format: Json | None = None, **more: Any
    ) -> GenerateRequest:
        n, beams = self.n or 1, self.best_of or 1
        if self.best_of and n > beams:
            raise BadField(f"best_of is {beams}; it must be at least n, which is {n}", "best_of")
        if beams > 1 and self.stream:
            raise BadField("best_of cannot be streamed, since the best is known only at the end", "best_of")
        for name, neutral in _NOT_IN_BEAM_SEARCH.items():
            if beams > 1 and getattr(self, name) not in (None, *neutral):
                raise BadField(f"{name} cannot be used with best_of, which is a beam search", name)
        wanted = response_format or self.response_format or {}
        nested = wanted.get("json_schema")
        sampling = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        sampling["logit_bias"] = self.logit_bias or None
        return GenerateRequest(
            prompts=prompts,
            sampling=Sampling(**sampling),
            n=n,
            beams=self.best_of,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ())),
            keep_stop=bool(self.include_stop_str_in_output),
            keep_special_tokens=self.skip_special_tokens is False,
            streamed=bool(self.stream),
            grammar=_grammar(wanted or None),
            strict=bool((nested if isinstance(nested, dict) else wanted).get("strict")),
            **more,
        )


class Function(Shallow, frozen=True, omit_defaults=True):
    name: _ToolName | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Function, frozen=True, omit_defaults=True):
    """A tool, or the choice of one. Chat completions nest the function, and responses do not.

    Either route takes either form.
    """

    type: str = "function"
    function: Function | None = None
    defer_loading: Any = unsupported()
    output_schema: Any = unsupported("describe the result in the tool's description")
    allowed_callers: Any = unsupported(passing=(["direct"],))


class Conversation(TextRequest, frozen=True, kw_only=True):
    """The fields that chat completions and responses share."""

    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    add_special_tokens: Any = unsupported("the chat template writes them")

    def chat(self, messages: list[Json], effort: str | None) -> Chat:
        """Without its pictures, which take time to get."""
        choice = self.tool_choice or "auto"
        tools = [] if choice == "none" else [_function(tool, "tools") for tool in self.tools or ()]
        if isinstance(choice, Tool):
            name = _function(choice, "tool_choice")["name"]
            tools = [tool for tool in tools if tool["name"] == name]
        must_call = choice not in ("auto", "none")
        if must_call and not tools:
            raise BadField("tool_choice demands a tool that is not among the tools", "tool_choice")
        return Chat(
            messages=messages,
            tools=tools,
            must_call=must_call,
            many_calls=False if isinstance(choice, Tool) else self.parallel_tool_calls,
            reasoning_effort=effort,
            variables=self.chat_template_kwargs or {},
        )


class ImageUrl(Fields, frozen=True):
    url: str
    detail: Any = unsupported(_ONE_DETAIL, _FULL_DETAIL)


class ContentPart(Fields, frozen=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    detail: Any = unsupported(_ONE_DETAIL, _FULL_DETAIL)
    file_id: Any = unsupported("send a picture as a data URL")

    @property
    def is_picture(self) -> bool:
        return self.type in ("image_url", "input_image")


Content = str | list[ContentPart] | None


def content_of(content: Content, field: str) -> str | list[Json]:
    """A message's content for a template: a text or, if it has pictures, parts."""
    if not isinstance(content, list) or not any(part.is_picture for part in content):
        return text_of(content, field)
    parts: list[Json] = []
    for are_pictures, run in groupby(content, lambda part: part.is_picture):
        if are_pictures:
            parts += ({"type": "image"} for _ in run)
        else:
            parts.append({"type": "text", "text": text_of(list(run), field)})
    return parts


def picture_urls(contents: Iterable[Content], field: str) -> list[str]:
    parts = (part for content in contents if isinstance(content, list) for part in content)
    given = [part.image_url for part in parts if part.is_picture]
    if None in given:
        raise BadField("a picture has no `image_url`", field)
    return [each.url if isinstance(each, ImageUrl) else str(each) for each in given]


def text_of(content: Content, field: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if part.type not in _TEXT_PARTS:
            raise BadField(
                f"a part has the type {brief(part.type)}; expected text, or a user's picture", field
            )
        if part.text is None and part.refusal is None:
            raise BadField(f"a part of the type {part.type!r} has no `text`", field)
    return "\n".join(part.text or part.refusal or "" for part in content)


def _function(tool: Tool, field: str) -> Json:
    if tool.type != "function":
        raise BadField(f"{field} has the type {brief(tool.type)}; only 'function' is supported", field)
    function = tool.function or tool
    if not function.name:
        raise BadField("a function has no name", field)
    given = asdict(function) | {"strict": function.strict or tool.strict or None}
    return {key: given[key] for key in Function.__struct_fields__ if given[key] is not None}


def _grammar(response_format: Json | None) -> Json | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return json_grammar({"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema",
            "schema": dict(schema),
        }:
            return json_grammar(schema)
        case {"type": "json_schema"}:
            raise BadField("a json_schema format needs an object at json_schema.schema", "response_format")
        case {"type": "structural_tag", "format": dict(grammar)}:
            return grammar
    return response_format  # like OVMS, we pass on XGrammar's other formats, such as `regex`
