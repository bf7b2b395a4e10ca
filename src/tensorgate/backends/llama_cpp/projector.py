"""A model's projector, which turns pictures into embeddings that the model reads among its tokens."""

import ctypes
import secrets
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, closing
from hashlib import sha256
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace
from PIL import Image

from tensorgate.backends.huggingface.chat_template import ChatTemplate
from tensorgate.backends.llama_cpp.context import LlamaContext
from tensorgate.backends.llama_cpp.library import InputPart, InputText, llama, take_errors
from tensorgate.backends.llama_cpp.model import Model
from tensorgate.core.decoding.pictures import Picture
from tensorgate.core.headroom import headroom
from tensorgate.core.tasks.generation import Chat, ContextExceeded, Json
from tensorgate.errors import ConfigError, Internal, InvalidArgument, TooLarge

MAX_TOTAL_PIXELS = 2**28
MAX_ASPECT_RATIO = 200
"""A thinner picture would be scaled to nothing."""
WHOLE_PICTURE_TOKENS = 2048
"""The size of a step for a model that must see all of a picture's tokens in one."""
_BYTES_PER_TOKEN = 2**16
"""Of the scaled pixels that wait to be read, at most."""
_JOINER = "\u2060"
"""It has no width and no meaning."""


class Bitmap(NamedTuple):
    """With a size alone, it is enough to count a picture's tokens."""

    size: tuple[int, int]
    rgb: bytes | None = None
    digest: bytes = b""


class _Chunks:
    """Owns an `mtmd_input_chunks`."""

    def __init__(self) -> None:
        self.handle = llama.mtmd_input_chunks_init()
        weakref.finalize(self, llama.mtmd_input_chunks_free, self.handle)

    def each(self) -> list[int]:
        count = llama.mtmd_input_chunks_size(self.handle)
        return [llama.mtmd_input_chunks_get(self.handle, number) for number in range(count)]

    def tokens(self) -> int:
        return sum(map(llama.mtmd_input_chunk_get_n_tokens, self.each()))


class PictureChunk(NamedTuple):
    """A picture, or one of its tiles, which is encoded and read in one go."""

    projector: int
    handle: int
    owner: _Chunks
    tokens: int
    positions: int

    def read(self, context: LlamaContext, slot: int, position: int) -> None:
        handles, end = (self.projector, context.handle, self.handle), ctypes.c_int32()
        if llama.mtmd_helper_eval_chunk_single(*handles, position, slot, context.batch_tokens, False, end):
            raise Internal(f"llama.cpp cannot read a picture: {take_errors()}")


class Projector:
    """A loaded `mtmd_context`, with the way in which the model's chat template shows a picture."""

    def __init__(self, file: Path, model: Model, template: ChatTemplate, threads: int) -> None:
        params = llama.mtmd_context_params_default()
        params.use_gpu, params.n_threads = model.on_gpu, threads
        params.print_timings = params.warmup = False
        if not (handle := llama.mtmd_init_from_file(bytes(file), model.handle, params)):
            raise ConfigError(f"llama.cpp cannot load the projector {file.name!r}: {take_errors()}")
        self.name, self._handle = file.name, handle
        self.sees: bool = llama.mtmd_support_vision(handle)
        """False for one that only hears."""
        self.reads_whole: bool = llama.mtmd_decode_use_non_causal(handle, None)
        self._placeholder = _placeholder(template)
        self._marker = self._placeholder or f"<{secrets.token_hex()}>"

    def for_template(self, chat: Chat) -> Chat:
        """Some templates take only text, in which a marker then stands for a picture."""
        if not chat.pictures:
            return chat
        return replace(chat, messages=[each | self._content(each.get("content")) for each in chat.messages])

    def encode(
        self, prompt: str, files: list[bytes], context: int
    ) -> tuple[list[int], dict[int, PictureChunk]]:
        """The prompt's tokens, and its pictures' chunks by where they begin. Blocks.

        A picture's tokens are negative, and differ from picture to picture, so that a cache can compare them.
        """
        texts = prompt.split(self._marker)
        if len(texts) != len(files) + 1:
            raise InvalidArgument(
                f"the messages have {len(files)} pictures, and the model's chat template marks "
                f"{len(texts) - 1}; put the pictures in the user's messages"
            )
        pictures = _opened(files)
        count = self._chunks(texts, (Bitmap(each.stored_size) for each in pictures)).tokens()
        if count >= context:
            raise ContextExceeded(
                f"this model's maximum context length is {context} tokens, and the prompt has {count} with "
                "its pictures; send fewer or smaller ones"
            )
        with headroom.claim(count * _BYTES_PER_TOKEN):
            chunks = self._chunks(texts, map(decoded, pictures, files))
        return self._tokens(chunks)

    def _content(self, content: Any) -> Json:
        if isinstance(content, str):
            return {"content": self._as_text(content)}
        if not content:
            return {}
        parts = [_text(self._as_text(part["text"])) if "text" in part else part for part in content]
        if self._placeholder:
            return {"content": parts}
        return {"content": "".join(part.get("text", self._marker) for part in parts)}

    def _as_text(self, text: str) -> str:
        """With whatever looks like the marker broken."""
        return text.replace(self._marker, self._marker[0] + _JOINER + self._marker[1:])

    def _chunks(self, texts: list[str], pictures: Iterable[Bitmap]) -> _Chunks:
        parts, chunks = [], _Chunks()
        with ExitStack() as bitmaps:
            for text, picture in zip_longest(texts, pictures):
                if data := text.encode():
                    parts.append(InputPart(text=ctypes.pointer(InputText(data, len(data), False, True))))
                if picture:
                    bitmap = llama.mtmd_bitmap_init(*picture.size, picture.rgb)
                    bitmaps.callback(llama.mtmd_bitmap_free, bitmap)
                    llama.mtmd_bitmap_set_id(bitmap, picture.digest)
                    parts.append(InputPart(bitmap=bitmap))
            listed = (ctypes.POINTER(InputPart) * len(parts))(*map(ctypes.pointer, parts))
            if llama.mtmd_tokenize_from_parts(self._handle, chunks.handle, listed, len(parts), False):
                raise InvalidArgument(f"the model cannot take one of the pictures: {take_errors()}")
        return chunks

    def _tokens(self, chunks: _Chunks) -> tuple[list[int], dict[int, PictureChunk]]:
        tokens: list[int] = []
        pictures = {}
        for chunk in chunks.each():
            if text := llama.mtmd_input_chunk_get_tokens_text(chunk, count := ctypes.c_size_t()):
                tokens += text[: count.value]
                continue
            size, positions = (
                llama.mtmd_input_chunk_get_n_tokens(chunk),
                llama.mtmd_input_chunk_get_n_pos(chunk),
            )
            if self.reads_whole and size > WHOLE_PICTURE_TOKENS:
                raise InvalidArgument(f"a picture has {size} tokens; the limit is {WHOLE_PICTURE_TOKENS}")
            pictures[len(tokens)] = PictureChunk(self._handle, chunk, chunks, size, positions)
            tokens += [-1 - int(llama.mtmd_input_chunk_get_id(chunk), 16) % 2**63] * size
        if tokens[-1] < 0:
            raise InvalidArgument("the prompt ends with a picture; put some text after it")
        return tokens, pictures


def _opened(files: list[bytes]) -> list[Picture]:
    """Their headers are enough to refuse them."""
    pictures = [Picture(file, f"picture {number}") for number, file in enumerate(files, 1)]
    if (pixels := sum(each.pixel_count for each in pictures)) > MAX_TOTAL_PIXELS:
        raise TooLarge(f"the pictures have {pixels} pixels in all; the limit is {MAX_TOTAL_PIXELS}")
    for each in pictures:
        if max(each.stored_size) > MAX_ASPECT_RATIO * min(each.stored_size):
            raise InvalidArgument(f"{each.label} is over {MAX_ASPECT_RATIO} times longer than wide; crop it")
    return pictures


def decoded(picture: Picture, file: bytes) -> Bitmap:
    """Upright, in 8 bits, and on white where it is transparent."""
    with headroom.claim(picture.pixel_count * 16):
        image = picture.as_8_bit_image()
        with closing(image):
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return Bitmap(image.size, image.convert("RGB").tobytes(), sha256(file).hexdigest().encode())


def _placeholder(template: ChatTemplate) -> str:
    """What the template writes for a picture. Empty if it takes no parts, and would print them as a list."""
    content = [_text("⟦"), {"type": "image"}, _text("⟧")]
    try:
        prompt = template.render(Chat(messages=[{"role": "user", "content": content}]))
    except InvalidArgument:
        return ""
    between = prompt.partition("⟦")[2].rpartition("⟧")[0].strip()
    return "" if "type" in between else between


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
