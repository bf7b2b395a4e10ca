"""Writes GGUF files, for the tests and the benchmarks: real models from their checkpoints, and tiny ones."""

import json
import re
from functools import cache
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 - teaches NumPy the checkpoints' bfloat16
import numpy as np
from gguf import MODEL_ARCH, GGMLQuantizationType, TokenType
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

from tests.support.environments import CACHE, locked

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

TINY_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tool_call>"]
"""The first tokens of a tiny model. One for each byte follows, and last comes one for two zero bytes."""
TINY_TEMPLATE = (
    "{% for tool in tools or [] %}Call with <tool_call>: {{ tool.function.name }}\n{% endfor %}"
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n\n"  # Jinja drops one
)
_FILE_TYPES = {"F32": "ALL_F32", "F16": "MOSTLY_F16", "Q8_0": "MOSTLY_Q8_0"}


def checkpoint(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))


@cache
def converted(name, precision):
    """A Llama, BERT or Idefics3 model from the Hub. It is kept between runs, and tests must not write to it.

    The projector of an Idefics3 lies beside it, and scales a picture to two tiles' width in place of four.
    """
    file = CACHE / "gguf" / name / f"{name.rpartition('/')[2]}-{precision}.gguf"
    with locked(file.name):
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            _convert(checkpoint(name), partial := file.with_suffix(".partial"), precision)
            partial.rename(file)
    return file


def write_tiny(
    file, context=512, template=TINY_TEMPLATE, metadata=None, seed=0, shard_tensors=0, kind="llama"
):
    """A model with random weights in 32 bits. It writes only ASCII, and never ends an answer by itself.

    The `kind` gemma3 has a sliding window of 24 tokens, and lfm2 has a recurrent layer beside its attention.
    """
    random, width, size = np.random.default_rng(seed), 64, len(TINY_SPECIAL) + 257
    config = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 2, "rope_theta": 1000}
    config |= {"num_attention_heads": 2, "rms_norm_eps": 1e-5}
    config["num_key_value_heads"] = [0, 2] if kind == "lfm2" else 2
    writer = _llama_writer(file, config | {"max_position_embeddings": context}, shard_tensors, kind)
    letters = gguf.vocab.bytes_to_unicode()
    vocabulary = [*TINY_SPECIAL, *map(letters.get, range(256)), letters[0] * 2]
    _add_bpe(writer, vocabulary, TINY_SPECIAL, [f"{letters[0]} {letters[0]}"], 1, 2, template)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {"token_embd": random.normal(size=(size, width)), "output_norm": np.ones(width)}
    tensors["output"] = np.zeros((size, width))
    tensors["output"][len(TINY_SPECIAL) :][32:127] = random.normal(0, 0.4, (95, width))
    for layer in range(config["num_hidden_layers"]):
        tensors |= {f"blk.{layer}.{name}_norm": np.ones(width) for name in ("attn", "ffn")}
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            tensors[f"blk.{layer}.{name}"] = random.normal(0, 0.2, (width, width))
    if kind != "llama":
        tensors |= {f"blk.{layer}.attn_{name}_norm": np.ones(width // 2) for layer in (0, 1) for name in "qk"}
    if kind == "gemma3":
        writer.add_sliding_window(24)
        writer.add_sliding_window_pattern(2)
        after = (f"blk.{layer}.post_{name}_norm" for layer in (0, 1) for name in ("attention", "ffw"))
        tensors |= dict.fromkeys(after, np.ones(width))
    if kind == "lfm2":
        writer.add_shortconv_l_cache(3)
        tensors = {name: each for name, each in tensors.items() if not re.match(r"blk.0.attn_[qkvo]", name)}
        tensors["token_embd_norm"] = tensors.pop("output_norm")
        shapes = {"conv": (width, 3), "in_proj": (3 * width, width), "out_proj": (width, width)}
        tensors |= {f"blk.0.shortconv.{name}": random.normal(0, 0.2, each) for name, each in shapes.items()}
    _finish(writer, {f"{name}.weight": each for name, each in tensors.items()}, "F32")
    return file


def _convert(folder, file, precision):
    config, weights = _read(folder / "config.json"), load_file(folder / "model.safetensors")
    tokenizer = _read(folder / "tokenizer.json")
    if config["model_type"] == "bert":
        return _write_bert(file, config, tokenizer, weights, precision)
    if vision := config.get("vision_config"):
        _write_projector(file.with_name(f"mmproj-{file.stem}.gguf"), config, vision, weights, precision)
        weights = {name.replace("text_model.", ""): each for name, each in weights.items()}
    text, added = config.get("text_config", config), tokenizer["added_tokens"]
    writer = _llama_writer(file, text)
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    merges = [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    end = _read(folder / "generation_config.json")["eos_token_id"]
    template = _read(folder / ("chat_template.json" if vision else "tokenizer_config.json"))["chat_template"]
    special = {token["content"] for token in added}
    _add_bpe(writer, sorted(ids, key=ids.get), special, merges, text["bos_token_id"], end, template)
    heads = {"q_proj": text["num_attention_heads"], "k_proj": text["num_key_value_heads"]}
    for name, each in weights.items():
        if (count := heads.get(name.split(".")[-2])) and "vision" not in name:
            # llama.cpp rotates neighbouring pairs, where the checkpoint pairs a head's two halves.
            weights[name] = each.reshape(count, 2, -1, each.shape[1]).swapaxes(1, 2).reshape(each.shape)
    return _finish(writer, _renamed(weights, MODEL_ARCH.LLAMA, text), precision)


def _llama_writer(file, config, shard_tensors=0, architecture="llama"):
    writer = _text_writer(file, architecture, config, split_max_tensors=shard_tensors)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    return writer


def _text_writer(file, architecture, config, **options):
    writer = gguf.GGUFWriter(file, architecture, **options)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    return writer


def _add_bpe(writer, vocabulary, special, merges, start, end, template):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocabulary)
    writer.add_token_types(
        [TokenType.CONTROL if each in special else TokenType.NORMAL for each in vocabulary]
    )
    writer.add_token_merges(merges)
    writer.add_bos_token_id(start)
    writer.add_eos_token_id(end)
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)


def _write_bert(file, config, tokenizer, weights, precision):
    writer = _text_writer(file, "bert", config)
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    ids, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    pieces = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("bert")
    # llama.cpp marks the pieces that begin a word, where WordPiece marks the others.
    writer.add_token_list([p if p in special else p[2:] if p.startswith("##") else f"▁{p}" for p in pieces])
    writer.add_token_types([TokenType.CONTROL if each in special else TokenType.NORMAL for each in pieces])
    _finish(writer, _renamed(weights, MODEL_ARCH.BERT, config, without="pooler"), precision)


def _write_projector(file, config, vision, weights, precision):
    writer = gguf.GGUFWriter(file, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_preproc_image_size(2 * vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    _finish(writer, _renamed(weights, MODEL_ARCH.MMPROJ, vision), precision)


def _renamed(weights, architecture, config, without="\0"):
    """Those that the architecture knows, by its names for them."""
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    found = {
        names.get_name(name, (".weight", ".bias")): each
        for name, each in weights.items()
        if without not in name
    }
    return {name: each for name, each in found.items() if name}


def _finish(writer, tensors, precision):
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[precision]])
    for name, each in tensors.items():
        is_narrowed = each.ndim == 2 and not name.endswith(("position_embd.weight", "token_types.weight"))
        kind = GGMLQuantizationType[precision if is_narrowed else "F32"]
        writer.add_tensor(name, gguf.quantize(each.astype(np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _read(file):
    return json.loads(file.read_text(encoding="utf-8"))
