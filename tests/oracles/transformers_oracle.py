"""Answers cases with Transformers' `generate`. It runs in the environment that has that library.

Reads a JSON object of cases, each a function below with its arguments, and writes one of their results.
"""

import json
import sys
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import transformers


@lru_cache(1)
def load(kind, name):
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


def tokenize(folder, texts):
    return transformers.AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]


def write(name, folder, prompt, kind="AutoModelForCausalLM", template=None, **options):
    """The weights are those of `name`, and all settings are those of `folder`."""
    model, tokenizer = load(kind, name), transformers.AutoTokenizer.from_pretrained(folder)
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if isinstance(prompt, str):
        tokens = tokenizer(prompt)["input_ids"]
    else:
        tokens = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, **template)["input_ids"]
    given = 1 if model.config.is_encoder_decoder else len(tokens)
    frequency, presence = (options.pop(f"{each}_penalty", 0) for each in ("frequency", "presence"))
    if bias := options.pop("logit_bias", None):
        options["sequence_bias"] = {(int(token),): float(value) for token, value in bias.items()}

    def penalise(ids, scores):
        """OpenAI's formula, which Transformers lacks."""
        counts = torch.stack([torch.bincount(row[given:], minlength=scores.shape[1]) for row in ids])
        return scores - frequency * counts - presence * (counts > 0)

    [whole] = model.generate(
        torch.tensor([tokens]), tokenizer=tokenizer, logits_processor=[penalise], **options
    )
    inputs = {"input_ids": whole[None, :-1]}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": torch.tensor([tokens]), "decoder_input_ids": whole[None, :-1]}
    logprobs = model(**inputs).logits[0].log_softmax(-1)
    return {
        "text": tokenizer.decode(whole[given:], skip_special_tokens=True),
        "usage": [len(tokens), len(whole) - given],
        "logprobs": logprobs.gather(1, whole[1:, None])[:, 0].tolist(),
        "likeliest": logprobs.topk(3).values.tolist(),
    }


def listen(name, folder, samples, prompt=None, **options):
    model = load("WhisperForConditionalGeneration", name)
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    processor, sound = transformers.WhisperProcessor.from_pretrained(name), np.load(samples)
    long = {"truncation": False, "padding": "longest"} if len(sound) > 30 * 16_000 else {}
    inputs = processor(sound, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True, **long)
    if long:
        options["return_timestamps"] = True
    if prompt:
        options["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
    found = model.generate(**inputs, return_segments=True, **options)
    start = model.generation_config.decoder_start_token_id
    first = model(inputs["input_features"][..., :3000], decoder_input_ids=torch.tensor([[start]])).logits[
        0, 0
    ]

    def described(segment):
        scores = torch.stack(segment["result"]["scores"]) if "output_scores" in options else torch.zeros(1, 1)
        return {
            "text": processor.decode(segment["tokens"], skip_special_tokens=True),
            "times": [float(segment["start"]), float(segment["end"])],
            "avg_logprob": scores.log_softmax(-1).max(-1).values.mean().item(),
            "ends": segment["token_timestamps"].tolist() if "token_timestamps" in segment else None,
            "pieces": [processor.decode([token]) for token in segment["tokens"]],
        }

    return {
        "segments": list(map(described, found["segments"][0])),
        "no_speech_prob": first.softmax(-1)[model.generation_config.no_timestamps_token_id - 1].item(),
    }


cases, results = map(Path, sys.argv[1:])
torch.set_num_threads(1)  # its threads spin, which is slow beside other tests
with torch.no_grad():
    found = {key: globals()[kind](**given) for key, (kind, given) in json.loads(cases.read_text()).items()}
results.write_text(json.dumps(found))
