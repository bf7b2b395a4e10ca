"""Makes tiny vision-language models with random weights, answers chats with them, and exports them.

It runs in the environment that converts models. Its arguments are a folder and the families. The folder's
chats.json names each picture's file. Each family gets a checkpoint, an export and the answers there.
"""

import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

import tokenizers
import torch
import transformers
from PIL import Image

SPECIAL = ["<s>", "</s>", "<|turn|>", "<image>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
SPECIAL += ["<|video_pad|>", "<start_of_image>", "<image_soft_token>", "<end_of_image>"]
PRINTABLE = 94
PENALTY = 3.0
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}: "
    "{% for part in message.content %}{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}"
    "{% endif %}{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 2, "max_position_embeddings": 400, "bos_token_id": 0, "eos_token_id": 1}
TEXT |= {"vocab_size": len(SPECIAL) + 256}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 56}


def tokenizer(picture):
    """A token for each byte. It opens a text with <s>, and so does the template."""
    pieces = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    native = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(pieces)}, []))
    native.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    native.decoder = tokenizers.decoders.ByteLevel()
    native.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    native.add_special_tokens(SPECIAL)
    template = TEMPLATE.replace("PICTURE", picture)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=native, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def llava():
    config = transformers.LlavaConfig(
        vision_config=VISION | {"model_type": "clip_vision_model", "patch_size": 8},
        text_config=TEXT | {"model_type": "llama"},
        image_token_index=SPECIAL.index("<image>"),
        image_seq_length=49,
    )
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 56}, crop_size=56)
    return config, pictures, "<image>\n", lambda seen, nth: "<image>" * 49 + "\n"


def qwen2_vl():
    rope = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [4, 6, 6]}
    names = ("vision_start", "image", "vision_end", "video")
    config = transformers.Qwen2VLConfig(
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2},
        text_config=TEXT | {"rope_parameters": rope},
        **{f"{name}_token_id": token for token, name in enumerate(names, SPECIAL.index("<|vision_start|>"))},
    )
    pictures = transformers.Qwen2VLImageProcessorPil(min_pixels=56 * 56, max_pixels=28 * 28 * 1000)
    tag = "<|vision_start|><|image_pad|><|vision_end|>"

    def filled(seen, nth):
        return tag.replace("<|image_pad|>", "<|image_pad|>" * (int(seen["image_grid_thw"][nth].prod()) // 4))

    return config, pictures, tag, filled


def gemma3():
    names = ("boi", "image", "eoi")
    config = transformers.Gemma3Config(
        vision_config=VISION | {"vision_use_head": False, "patch_size": 7},
        text_config=TEXT | {"head_dim": 32, "query_pre_attn_scalar": 32, "tie_word_embeddings": False},
        mm_tokens_per_image=16,
        tie_word_embeddings=False,
        **{
            f"{name}_token_index": token
            for token, name in enumerate(names, SPECIAL.index("<start_of_image>"))
        },
    )
    pictures = transformers.Gemma3ImageProcessorPil(size={"height": 56, "width": 56})
    filled = f"\n\n<start_of_image>{'<image_soft_token>' * 16}<end_of_image>\n\n"
    return config, pictures, "<start_of_image>", lambda seen, nth: filled


def answers(family, folder, chats):
    config, pictures, tag, filled = globals()[family]()
    torch.manual_seed(0)
    model, words = transformers.AutoModelForImageTextToText.from_config(config).eval(), tokenizer(tag)
    for weights in model.parameters():
        if weights.dim() > 1:  # so large that every token and pixel counts
            weights.normal_(std=1.5 * weights[0].numel() ** -0.5)
    model.lm_head.weight[: len(SPECIAL)] = model.lm_head.weight[len(SPECIAL) + PRINTABLE :] = 0
    model.generation_config = transformers.GenerationConfig(eos_token_id=1, pad_token_id=1)
    for each in (model, words, pictures):
        each.save_pretrained(folder)

    def answer(messages):
        """Transformers' processors need torchvision, so each picture's tokens are filled in here."""
        parts = [part for message in messages for part in message["content"]]
        given = [Image.open(root / part["file"]) for part in parts if part["type"] == "image"]
        seen = dict(pictures(given, return_tensors="pt")) if given else {}
        first, *rest = words.apply_chat_template(messages, add_generation_prompt=True, tokenize=False).split(
            tag
        )
        prompt = first + "".join(filled(seen, nth) + text for nth, text in enumerate(rest))
        ids = torch.tensor([tokens := words.encode(prompt, add_special_tokens=False)])
        seen.pop("num_crops", None)
        if marks := {"qwen2_vl": "mm_token_type_ids", "gemma3": "token_type_ids"}.get(family):
            seen[marks] = (ids == config.image_token_id).long()
        found = model.generate(
            ids, **seen, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
        )
        written = found.sequences[0, len(tokens) :]
        penalised = model.generate(ids, **seen, max_new_tokens=8, repetition_penalty=PENALTY)[
            0, len(tokens) :
        ]
        return {
            "penalised": words.decode(penalised, skip_special_tokens=True),
            "text": words.decode(written, skip_special_tokens=True),
            "usage": [len(tokens), len(written)],
            "logprobs": torch.cat(found.logits).log_softmax(-1).max(-1).values.tolist(),
        }

    return {name: answer(messages) for name, messages in chats.items()}


def export(checkpoint, folder):
    """As `tensorgate pull` does. A process for each model would take three times as long."""
    sys.argv[1:] = ["export", "openvino", "--model", str(checkpoint), "--task", "image-text-to-text"]
    sys.argv += ["--library", "transformers", "--weight-format", "fp32", str(folder)]
    import_module("optimum.commands.optimum_cli").main()
    for file in checkpoint.glob("*.json"):
        if not (folder / file.name).exists():
            shutil.copy(file, folder)


root, families = Path(sys.argv[1]), sys.argv[2:]
sys.modules["openvino_telemetry"] = None
torch.set_num_threads(1)
chats = json.loads((root / "chats.json").read_text())
with torch.no_grad():  # all before the exporter, which patches Transformers
    found = {family: answers(family, root / "checkpoints" / family, chats) for family in families}
for family in families:
    export(root / "checkpoints" / family, root / family)
(root / "answers.json").write_text(json.dumps(found))
