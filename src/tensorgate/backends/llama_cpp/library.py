"""llama.cpp's C API, as the xllamacpp wheel exports it.

The wheel's Python API is llama.cpp's HTTP server, which always listens on a port, and shows no logits. So its
binary is called through ctypes instead. Every call releases the interpreter's lock.
"""

import ctypes
from collections import deque
from ctypes import POINTER, Structure, c_bool, c_char_p, c_float, c_int8, c_int32, c_size_t, c_uint32
from ctypes import c_void_p as pointer
from typing import Any

from xllamacpp import __version__, xllamacpp

from tensorgate.errors import ConfigError

RELEASE = "2026.10.11549"
"""The structures below are those of this release's llama.h and mtmd.h, and change between releases."""

if __version__.partition("+")[0] != RELEASE:
    raise ConfigError(f"xllamacpp is {__version__}, and GGUF files need xllamacpp=={RELEASE}; install that")

_ERROR_LEVEL = 4


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


class ModelParams(Structure):
    _fields_ = _fields(
        (pointer, "devices tensor_buft_overrides"),
        (c_int32, "n_gpu_layers split_mode load_mode lazy_mode main_gpu"),
        (pointer, "tensor_split progress_callback progress_callback_user_data kv_overrides"),
        (c_bool, "vocab_only check_tensors use_extra_bufts no_host no_alloc load_mtp"),
    )


class ContextParams(Structure):
    _fields_ = _fields(
        (c_uint32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max n_outputs_max_per_seq"),
        (c_int32, "n_threads n_threads_batch ctx_type rope_scaling_type pooling_type attention_type"),
        (c_int32, "flash_attn_type"),
        (c_float, "rope_freq_base rope_freq_scale"),
        (c_float, "yarn_ext_factor yarn_attn_factor yarn_beta_fast yarn_beta_slow"),
        (c_uint32, "yarn_orig_ctx"),
        (c_float, "defrag_thold"),
        (pointer, "cb_eval cb_eval_user_data"),
        (c_int32, "type_k type_v"),
        (c_size_t, "moe_cache_size"),
        (pointer, "abort_callback abort_callback_data"),
        (c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
        (pointer, "samplers"),
        (c_size_t, "n_samplers"),
        (pointer, "ctx_other"),
    )


class Batch(Structure):
    _fields_ = _fields(
        (c_int32, "n_tokens"),
        (POINTER(c_int32), "token"),
        (pointer, "embd"),
        (POINTER(c_int32), "pos n_seq_id"),
        (POINTER(POINTER(c_int32)), "seq_id"),
        (POINTER(c_int8), "logits"),
    )


class ProjectorParams(Structure):
    _fields_ = _fields(
        (c_bool, "use_gpu"),
        (pointer, "device"),
        (c_bool, "print_timings"),
        (c_int32, "n_threads"),
        (c_char_p, "image_marker media_marker"),
        (c_int32, "flash_attn_type"),
        (c_bool, "warmup"),
        (c_int32, "image_min_tokens image_max_tokens"),
        (pointer, "cb_eval cb_eval_user_data"),
        (c_int32, "batch_max_tokens"),
        (pointer, "progress_callback progress_callback_user_data"),
    )


class InputText(Structure):
    _fields_ = _fields((c_char_p, "text"), (c_size_t, "text_len"), (c_bool, "add_special parse_special"))


class InputPart(Structure):
    _fields_ = _fields((POINTER(InputText), "text"), (pointer, "bitmap"))


_Log = ctypes.CFUNCTYPE(None, c_int32, c_char_p, pointer)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "llama_backend_init": (None,),
    "llama_log_set mtmd_helper_log_set": (None, _Log, pointer),
    "llama_supports_gpu_offload": (c_bool,),
    "llama_model_default_params": (ModelParams,),
    "llama_model_load_from_file": (pointer, c_char_p, ModelParams),
    "llama_model_meta_val_str": (c_int32, pointer, c_char_p, pointer, c_size_t),
    "llama_model_n_ctx_train llama_model_n_embd_out llama_model_n_swa llama_model_ftype": (c_int32, pointer),
    "llama_model_has_encoder llama_model_has_decoder llama_model_is_diffusion": (c_bool, pointer),
    "llama_model_is_recurrent llama_model_is_hybrid": (c_bool, pointer),
    "llama_model_get_vocab llama_get_memory": (pointer, pointer),
    "llama_vocab_type llama_vocab_n_tokens": (c_int32, pointer),
    "llama_vocab_bos llama_vocab_eos llama_vocab_pad": (c_int32, pointer),
    "llama_vocab_get_add_bos": (c_bool, pointer),
    "llama_vocab_get_suppress_tokens": (POINTER(c_int32), pointer, POINTER(c_int32)),
    "llama_vocab_get_attr": (c_int32, pointer, c_int32),
    "llama_vocab_is_eog llama_vocab_is_control": (c_bool, pointer, c_int32),
    "llama_tokenize": (c_int32, pointer, c_char_p, c_int32, pointer, c_int32, c_bool, c_bool),
    "llama_token_to_piece": (c_int32, pointer, c_int32, pointer, c_int32, c_int32, c_bool),
    "llama_context_default_params": (ContextParams,),
    "llama_init_from_model": (pointer, pointer, ContextParams),
    "llama_free mtmd_bitmap_free mtmd_input_chunks_free": (None, pointer),
    "llama_batch_init": (Batch, c_int32, c_int32, c_int32),
    "llama_batch_free": (None, Batch),
    "llama_decode": (c_int32, pointer, Batch),
    "llama_get_logits_ith llama_get_embeddings_seq": (POINTER(c_float), pointer, c_int32),
    "llama_memory_seq_rm": (c_bool, pointer, c_int32, c_int32, c_int32),
    "llama_memory_seq_cp": (None, pointer, c_int32, c_int32, c_int32, c_int32),
    "llama_memory_seq_pos_min llama_memory_seq_pos_max": (c_int32, pointer, c_int32),
    "llama_state_seq_get_size": (c_size_t, pointer, c_int32),
    "llama_state_seq_get_data llama_state_seq_set_data": (c_size_t, pointer, pointer, c_size_t, c_int32),
    "mtmd_context_params_default": (ProjectorParams,),
    "mtmd_init_from_file": (pointer, c_char_p, pointer, ProjectorParams),
    "mtmd_support_vision": (c_bool, pointer),
    "mtmd_decode_use_non_causal": (c_bool, pointer, pointer),
    "mtmd_bitmap_init": (pointer, c_uint32, c_uint32, c_char_p),
    "mtmd_bitmap_set_id": (None, pointer, c_char_p),
    "mtmd_input_chunks_init": (pointer,),
    "mtmd_tokenize_from_parts": (c_int32, pointer, pointer, POINTER(POINTER(InputPart)), c_size_t, c_bool),
    "mtmd_input_chunks_size mtmd_input_chunk_get_n_tokens": (c_size_t, pointer),
    "mtmd_input_chunks_get": (pointer, pointer, c_size_t),
    "mtmd_input_chunk_get_n_pos": (c_int32, pointer),
    "mtmd_input_chunk_get_id": (c_char_p, pointer),
    "mtmd_input_chunk_get_tokens_text": (POINTER(c_int32), pointer, POINTER(c_size_t)),
    "mtmd_helper_eval_chunk_single": (c_int32, *[pointer] * 3, *[c_int32] * 3, c_bool, POINTER(c_int32)),
}
"""By the names of the functions that share it: the result's type, and then those of the arguments."""

llama = ctypes.CDLL(xllamacpp.__file__)
for _names, (_result, *_arguments) in _SIGNATURES.items():
    for _name in _names.split():
        getattr(llama, _name).restype, getattr(llama, _name).argtypes = _result, _arguments

_errors: deque[str] = deque(maxlen=3)


def _keep_error(level: int, text: bytes, _: int) -> None:
    """The other levels are hundreds of lines at a load, and can quote prompts."""
    if level == _ERROR_LEVEL:
        _errors.append(" ".join(text.decode(errors="replace").split())[:300])


def take_errors() -> str:
    """What llama.cpp has lately logged as errors. Its functions say only that they failed."""
    text = "; ".join(_errors.copy())
    _errors.clear()
    return text or "it gave no reason"


_log = _Log(_keep_error)  # it must outlive every call
llama.llama_log_set(_log, None)
llama.mtmd_helper_log_set(_log, None)
llama.llama_backend_init()
