"""Runs beside PyTorch: makes tiny random models, or writes what `transformers.pipeline` answers.

make FOLDER VOCABULARY TRACER      each model goes to FOLDER/NAME, as PyTorch weights and converted
ask CASES RESULTS                  a case is [task, folder, inputs, parameters]
"""

import json
import runpy
import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers as tf

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "E-ORG"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SMALL |= {"initializer_range": 0.4}
SEQ2SEQ = {f"{side}_layers": 1 for side in ("encoder", "decoder")}
SEQ2SEQ |= {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("attention_heads", "ffn_dim")}
SEQ2SEQ |= {"d_model": 16, "init_std": 0.4}
RESNET = {"embedding_size": 4, "hidden_sizes": [4, 4, 8, 8], "depths": [1, 1, 1, 1]}
CONVNEXT = {
    "feature_extractor_type": "ConvNextFeatureExtractor",
    "size": 63,
    "crop_pct": 0.875,
    "resample": 3,
}
DETR = {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 96, "longest_edge": 150}}


def labelled(*labels):
    return {"id2label": dict(enumerate(labels)), "label2id": {name: n for n, name in enumerate(labels)}}


def tiny_models(vocabulary):
    """By name: the task, the model's class, its configuration, and its tokenizer or preprocessor."""
    words = Path(vocabulary).read_text().splitlines()
    pieces = tf.BertTokenizer(vocab={word: n for n, word in enumerate(words)}, model_max_length=64)
    merges = tf.RobertaTokenizer(model_max_length=64).train_new_from_iterator([words[1900:4000]], 600)
    bert = SMALL | {"vocab_size": len(words), "max_position_embeddings": 64}
    roberta = SMALL | {"vocab_size": 600, "max_position_embeddings": 66}
    ids = {f"{role}_token_id": getattr(merges, f"{role}_token_id") for role in ("pad", "bos", "eos")}
    bart = SEQ2SEQ | ids | {"vocab_size": 600, "max_position_embeddings": 64}
    bart |= labelled("contradiction", "neutral", "entailment")
    topics = bert | labelled("a", "b", "c") | {"problem_type": "multi_label_classification"}
    tags, resnet = labelled(*TAGS), RESNET | labelled(*"abcdefg")
    backbone = tf.ResNetConfig(**RESNET, out_features=["stage4"])
    detr = SEQ2SEQ | labelled("cat", "dog") | {"backbone_config": backbone, "num_queries": 6}
    return {
        "topics": ("text_classification", tf.BertForSequenceClassification, topics, pieces),
        "nli": ("zero_shot_classification", tf.BartForSequenceClassification, bart, merges),
        "ner": ("token_classification", tf.BertForTokenClassification, bert | tags, pieces),
        "ner-bpe": ("token_classification", tf.RobertaForTokenClassification, roberta | tags, merges),
        "qa": ("question_answering", tf.BertForQuestionAnswering, bert, pieces),
        "qa-bpe": ("question_answering", tf.RobertaForQuestionAnswering, roberta, merges),
        "resnet": ("image_classification", tf.ResNetForImageClassification, resnet, CONVNEXT),
        "detr": ("object_detection", tf.DetrForObjectDetection, detr, DETR),
    }


def make(root, vocabulary, tracer):
    convert = runpy.run_path(tracer)["convert"]
    for name, (task, kind, settings, reader) in tiny_models(vocabulary).items():
        torch.manual_seed(0)
        folder = Path(root, name)
        kind(kind.config_class(**settings)).save_pretrained(folder)
        if isinstance(reader, dict):
            (folder / "preprocessor_config.json").write_text(json.dumps(reader))
        else:
            reader.save_pretrained(folder)
        convert(str(folder), str(folder), task, "fp32")


@cache
def pipeline(task, folder):
    return tf.pipeline(task, folder, device="cpu")


def answer(task, folder, inputs, parameters):
    if task == "preprocess":
        from transformers.image_utils import load_image
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        made = AutoImageProcessor.from_pretrained(folder)(load_image(inputs), return_tensors="np")
        return np.savez(parameters, **made)
    if task == "interpolate":  # which is all that torchvision's resize calls
        pixels = torch.from_numpy(np.load(folder)).permute(2, 0, 1)[None]
        resized = torch.nn.functional.interpolate(pixels, inputs[::-1], mode=parameters, antialias=True)
        return resized[0].permute(1, 2, 0).tolist()
    return pipeline(task, folder)(inputs, **parameters)


def outcome(case):
    """A failure stands in for its answer, so that it fails only its own test."""
    try:
        return answer(*case)
    except Exception as error:
        return f"the oracle failed: {error!r}"


def ask(cases, results):
    answers = [outcome(case) for case in json.loads(Path(cases).read_text())]
    Path(results).write_text(json.dumps(answers, default=lambda number: number.item()))


if __name__ == "__main__":
    {"make": make, "ask": ask}[sys.argv[1]](*sys.argv[2:])
