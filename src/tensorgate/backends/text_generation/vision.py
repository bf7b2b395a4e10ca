"""Vision-language models, whose chats may hold pictures."""

import asyncio
import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from msgspec.structs import replace
from PIL import Image

from tensorgate.backends import Context
from tensorgate.backends.huggingface import CONFIG, read_object
from tensorgate.backends.huggingface.chat_template import ChatTemplate
from tensorgate.backends.huggingface.vision_families import Family, vision_family
from tensorgate.backends.text_generation import limits, pipeline
from tensorgate.backends.text_generation.batching import VisionPrompt
from tensorgate.backends.text_generation.exported import Start
from tensorgate.backends.text_generation.model import LanguageModel
from tensorgate.backends.text_generation.prompting import Prompted
from tensorgate.backends.text_generation.serving import Generation
from tensorgate.backends.text_generation.settings import Decoding
from tensorgate.backends.text_generation.unbatched import UnbatchedVision
from tensorgate.config.generative import TextOptions
from tensorgate.core.decoding.pictures import Picture
from tensorgate.core.headroom import headroom
from tensorgate.core.tasks.generation import Chat, GenerateRequest, Json, Prompt
from tensorgate.errors import ConfigError, Error, InvalidArgument, TooLarge

MAX_REQUEST_PIXELS = 2**28
MAX_ASPECT_RATIO = 200
"""A model that scales the short side up to its own would make a narrower picture huge."""
MAX_PATCHED_PIXELS = 2**22
"""A request's pictures are scaled down to this together, as attention over patches takes its square."""
UNSPLIT_TOKENS = 8192
"""The least that a step may hold, for a model whose prompts cannot be split."""

_BETWEEN_ENCODINGS_S = 0.01
_TAG = "<ov_genai_image_{}>"
_JOINER = "\u2060"
"""It has no width and no meaning, and keeps a tag in a user's text from being one."""


class VisionLanguageModel(LanguageModel):
    """GenAI takes the prompt as text, and puts each picture's embeddings where its tag is."""

    reads_pictures = True

    def __init__(self, folder: Path, context: Context) -> None:
        self._family = vision_family(kind := read_object(folder / CONFIG).get("model_type"))
        self._needs_batch = str(kind).startswith("gemma")
        """GenAI's stateful pipeline departs from Transformers after a Gemma's first token."""
        self._preprocessor = pipeline.preprocessor_of(folder)
        self._turns = asyncio.Lock()
        super().__init__(folder, context)
        self._unbatched = UnbatchedVision(
            lambda: pipeline.open_stateful(folder, self._spec, self._properties)
        )
        if not (scheduling := self._options.scheduling).dynamic_split_fuse:  # a longer prompt breaks the step
            self._context = min(self._context, scheduling.max_num_batched_tokens)

    def _workable(self, context: Context) -> TextOptions:
        """GenAI tells cached pictures apart by a few of their values alone, so none is cached."""
        options: TextOptions = context.options
        if options.draft or options.prompt_lookup:
            raise ConfigError("a vision-language model takes no draft model and no prompt lookup")
        workable = super()._workable(context)
        scheduling = replace(workable.scheduling, enable_prefix_caching=False)
        if self._family.bidirectional:
            step = max(scheduling.max_num_batched_tokens, UNSPLIT_TOKENS)
            scheduling = replace(scheduling, dynamic_split_fuse=False, max_num_batched_tokens=step)
        return replace(workable, scheduling=scheduling)

    def _template(self, folder: Path, tokenizer: Any, tokens: dict[str, str]) -> ChatTemplate:
        of_processor = read_object(folder / "chat_template.json").get("chat_template", "")
        return _VisionTemplate(folder, of_processor, tokens, self._family)

    async def _encode(self, prompt: Prompt, add_special_tokens: bool) -> list[int]:
        """The tokens of the text alone, which are enough to turn away a prompt that is far too long."""
        if not isinstance(prompt, str):
            raise InvalidArgument("a vision-language model takes its prompt as text, and not as tokens")
        return await super()._encode(re.sub(_TAG.format(r"\d+"), "", prompt) or prompt, add_special_tokens)

    async def _plan(self, request: GenerateRequest, decoding: Decoding, prompted: Prompted) -> Start:
        beside_batch = self._needs_stepwise(request, decoding, bool(prompted.grammar))
        structure = await self._structure(decoding, prompted)
        chat = request.prompts if isinstance(request.prompts, Chat) else None
        pictures = await asyncio.to_thread(self._decode, chat) if chat and chat.pictures else []
        context = self._context
        if request.max_tokens is None and not decoding.max_new_tokens:
            context = min(context, decoding.max_length or context)

        def start(generation: Generation, prompt: Prompt) -> AbstractContextManager[None]:
            config = self._config(request, generation, structure)
            config.apply_chat_template = not prompted.add_special_tokens  # see `pipeline.as_genai_reads`
            text = str(prompt) if chat else _as_text(str(prompt), self._family)
            vision = VisionPrompt(text, pictures, context, request.max_tokens)
            is_later = pictures and generation.choices[0].index
            run = self._batch.running(generation, config, vision)
            if beside_batch:
                if not is_later:
                    with run:  # only the batch refuses a prompt that is too long
                        pass
                return self._unbatched.running(generation, config, vision)
            # The first begins at once, so that a prompt which is too long gets its 400 before a stream opens.
            return self._in_turn(generation, run) if is_later else run

        if pictures:
            await self._turn()
        return start

    def _needs_stepwise(self, request: GenerateRequest, decoding: Decoding, structured: bool) -> str | None:
        """GenAI alone can read the prompt, so only a repetition penalty has a way out of the batch."""
        plain = replace(decoding, repetition_penalty=1)
        if reason := limits.beyond_genai(request, plain, self._options, lifted=True):
            raise limits.conflict(reason, "a vision-language model", decoding)
        if decoding.repetition_penalty == 1:
            return None
        if self._needs_batch:
            raise limits.conflict("repetition_penalty", "Gemma's vision-language models", decoding)
        reasons = {
            "a beam search": decoding.num_beams > 1,
            "frequency_penalty": decoding.frequency_penalty,
            "presence_penalty": decoding.presence_penalty,
            "logprobs": request.logprobs is not None,
        }
        if reason := next((name for name, applies in reasons.items() if applies), None):
            raise InvalidArgument(
                f"on OpenVINO, {reason} cannot be used with a vision-language model's repetition_penalty, "
                f"which is {decoding.repetition_penalty:g}; set that to 1"
            )
        return "repetition_penalty"

    async def _turn(self) -> None:
        """GenAI holds the interpreter's lock while it encodes a generation's pictures.

        Many in a row would stop the other streams for so long that the runner would be taken for stuck.
        """
        async with self._turns:
            await asyncio.sleep(_BETWEEN_ENCODINGS_S)

    @contextmanager
    def _in_turn(self, generation: Generation, run: AbstractContextManager[None]) -> Iterator[None]:
        async def wait_and_run() -> None:
            await self._turn()
            try:
                with run:
                    await asyncio.Future()
            except Error as error:
                generation.error = error
                generation.report()

        task = asyncio.create_task(wait_and_run())
        try:
            yield
        finally:
            task.cancel()

    def _decode(self, chat: Chat) -> list[ov.Tensor]:
        pictures = [Picture(file, f"picture {number}") for number, file in enumerate(chat.pictures, 1)]
        if (pixels := sum(each.pixel_count for each in pictures)) > MAX_REQUEST_PIXELS:
            raise TooLarge(f"the pictures have {pixels} pixels together; the limit is {MAX_REQUEST_PIXELS}")
        tensors = []
        for picture in pictures:
            with headroom.claim(16 * picture.pixel_count):
                image = picture.as_8_bit_image().convert("RGB")
                if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                    raise InvalidArgument(
                        f"{picture.label} has {image.width} x {image.height} pixels; "
                        f"one side may be at most {MAX_ASPECT_RATIO} times the other"
                    )
                if self._family.patches:
                    sides = _in_patches(image.size, self._preprocessor, MAX_PATCHED_PIXELS // len(pictures))
                    image = image.resize(sides, Image.Resampling.BICUBIC)
                tensors.append(ov.Tensor(np.array(image)[None]))
        return tensors


class _VisionTemplate(ChatTemplate):
    """Its prompts have GenAI's tag for each picture, and nothing else that GenAI would take for one."""

    def __init__(self, folder: Path, embedded: str, special_tokens: dict[str, str], family: Family) -> None:
        super().__init__(folder, embedded, special_tokens)
        self._family = family

    def render(self, chat: Chat) -> str:
        family = self._family
        messages, tools, variables = _as_text([chat.messages, chat.tools, chat.variables], family)
        messages = [_for_template(message, family) for message in messages]
        prompt = super().render(replace(chat, messages=messages, tools=tools, variables=variables))
        *before_pictures, rest = re.split(family.placed or _TAG.format(0), prompt)
        if len(before_pictures) != len(chat.pictures):
            raise InvalidArgument(
                f"the messages have {len(chat.pictures)} pictures, and the model's chat template marks "
                f"{len(before_pictures)}; put the pictures in the user's messages"
            )
        # Once more, as the template may have joined the two halves of a tag.
        tagged = (_as_text(text, family) + _TAG.format(number) for number, text in enumerate(before_pictures))
        return "".join([*tagged, _as_text(rest, family)])


def _as_text(value: Any, family: Family) -> Any:
    """Text or JSON, with every tag in it broken."""
    if isinstance(value, str):
        tags = rf"{family.reserved}|<ov_genai_[a-z]+_\d+>"
        return re.sub(tags, lambda tag: f"<{_JOINER}{tag[0][1:]}", value)
    if isinstance(value, dict):
        return {key: _as_text(each, family) for key, each in value.items()}
    return [_as_text(each, family) for each in value] if isinstance(value, list) else value


def _for_template(message: Json, family: Family) -> Json:
    """Some templates read only lists of parts, and others only text."""
    content = message.get("content")
    if family.placed and isinstance(content, str):
        return message | {"content": [{"type": "text", "text": content}]}
    if not family.placed and isinstance(content, list):
        texts = (_TAG.format(0) if part["type"] == "image" else part["text"] for part in content)
        return message | {"content": "\n".join(texts)}
    return message


def _in_patches(sides: tuple[int, int], preprocessor: Json, allowed: int) -> tuple[int, int]:
    """The sides in whole patches that Qwen's preprocessor gives a picture. GenAI's refuses a small one."""
    unit = preprocessor.get("patch_size", 14) * preprocessor.get("merge_size", 2)
    size = preprocessor.get("size", {})
    most = min(allowed, preprocessor.get("max_pixels") or size.get("longest_edge") or allowed)
    least = min(most, preprocessor.get("min_pixels") or size.get("shortest_edge") or 4 * unit**2)
    patches = [round(side / unit) for side in sides]
    if (area := math.prod(patches) * unit**2) > most:
        patches = [math.floor(side / math.sqrt(math.prod(sides) / most) / unit) for side in sides]
    elif area < least:
        patches = [math.ceil(side * math.sqrt(least / math.prod(sides)) / unit) for side in sides]
    width, height = (unit * max(1, count) for count in patches)
    return width, height
