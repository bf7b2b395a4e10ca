"""A GGUF file's weights and metadata, in memory."""

import ctypes
from pathlib import Path

from tensorgate.backends.llama_cpp import files, huge_pages
from tensorgate.backends.llama_cpp.library import llama, take_errors
from tensorgate.errors import ConfigError

_READ_WHOLE = 0  # LLAMA_LOAD_MODE_NONE, and LLAMA_LAZY_MODE_OFF
_ALL_F32 = 0


class Model:
    """A loaded `llama_model`. It lasts as long as its process, and keeps no file mapped."""

    def __init__(self, file: Path, on_gpu: bool) -> None:
        _check_files(file)
        params = llama.llama_model_default_params()
        params.load_mode = params.lazy_mode = _READ_WHOLE
        params.check_tensors = True
        params.n_gpu_layers = -1 if on_gpu else 0
        with huge_pages.for_new_memory():
            handle = llama.llama_model_load_from_file(bytes(file), params)
        if not handle:
            raise ConfigError(f"llama.cpp cannot load {file.name!r}: {take_errors()}")
        self.file, self.handle, self.on_gpu = file, handle, on_gpu
        self.architecture = self.metadata("general.architecture")
        self.context_length: int = llama.llama_model_n_ctx_train(handle)
        self.window: int = llama.llama_model_n_swa(handle)
        """How far back its sliding-window layers look, or 0."""
        self.recurrent: bool = llama.llama_model_is_recurrent(handle) or llama.llama_model_is_hybrid(handle)
        self.is_f32: bool = llama.llama_model_ftype(handle) == _ALL_F32
        self.causal = self.metadata(f"{self.architecture}.attention.causal") != "false"
        if self.context_length < 2:
            raise ConfigError(f"{file.name!r} states a context of {self.context_length} tokens")
        if llama.llama_model_is_diffusion(handle) or (
            llama.llama_model_has_encoder(handle) and llama.llama_model_has_decoder(handle)
        ):
            raise ConfigError(
                f"{file.name!r} is a {self.architecture} model, and of GGUF files only decoders and "
                "embedding models are served; serve the model that it was made from"
            )

    def metadata(self, key: str) -> str:
        """A value as text, which is empty if the file has none."""
        size = llama.llama_model_meta_val_str(self.handle, key.encode(), None, 0)
        buffer = ctypes.create_string_buffer(max(size, 0) + 1)
        llama.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")


def _check_files(file: Path) -> None:
    if files.is_projector(file.name):
        raise ConfigError(f"{file.name!r} is a projector; serve the language model, with this file beside it")
    if (shards := files.shards(file.name)) and shards[0] != file.name:
        raise ConfigError(f"{file.name!r} is a later part of a split model; serve {shards[0]!r}")
    if missing := next((name for name in shards if not file.with_name(name).is_file()), None):
        raise ConfigError(f"{file.name!r} is a split model, and {missing!r} is missing")
