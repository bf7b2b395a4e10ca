"""Exports a tiny random SpeechT5 to the folder in its argument, with what Transformers makes it say.

It runs in the environment that converts models.
"""

import string
import sys
from pathlib import Path

sys.modules["openvino_telemetry"] = None

import numpy as np  # noqa: E402
import openvino  # noqa: E402
import torch  # noqa: E402
import transformers as hf  # noqa: E402
from openvino_tokenizers import convert_tokenizer  # noqa: E402
from optimum.exporters.openvino import export_from_model  # noqa: E402
from tokenizers import Tokenizer, models, processors  # noqa: E402

SENTENCES = ("Good morning.", "How are you?")

folder = Path(sys.argv[1])
torch.manual_seed(0)
symbols = ["<s>", "<pad>", "</s>", "<unk>", *string.ascii_letters, *" .,?"]
characters = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, [], unk_token="<unk>"))
characters.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
tokenizer = hf.PreTrainedTokenizerFast(
    tokenizer_object=characters, unk_token="<unk>", eos_token="</s>", pad_token="<pad>"
)
sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
config = hf.SpeechT5Config(
    vocab_size=len(symbols),
    hidden_size=16,
    speech_decoder_prenet_units=16,
    speech_decoder_postnet_units=16,
    speech_decoder_postnet_layers=2,
    speech_decoder_prenet_dropout=0.0,  # it applies in inference too, and would make every answer differ
    initializer_range=0.3,
    architectures=["SpeechT5ForTextToSpeech"],
    **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
)
model = hf.SpeechT5ForTextToSpeech(config).eval()
model.speech_decoder_postnet.prob_out.bias.data.fill_(-30)  # so that it speaks for as long as it may
vocoder = hf.SpeechT5HifiGan(
    hf.SpeechT5HifiGanConfig(
        upsample_initial_channel=16,
        upsample_rates=[4, 4],
        upsample_kernel_sizes=[8, 8],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1]],
        normalize_before=False,
        initializer_range=0.1,
    )
).eval()
vocoder.save_pretrained(folder / "vocoder")

(folder / "voices").mkdir()
for name in ("ada", "bob"):
    (embedding := torch.randn(1, 512)).numpy().tofile(folder / f"voices/{name}.bin")
    rows = (tokenizer(text, return_tensors="pt").input_ids for text in SENTENCES)
    spoken = [model.generate_speech(ids, embedding, vocoder=vocoder) for ids in rows]
    np.save(folder / f"{name}.npy", torch.cat(spoken).numpy())

export_from_model(
    model, folder, task="text-to-audio-with-past", model_kwargs={"vocoder": str(folder / "vocoder")}
)
converted = convert_tokenizer(tokenizer, with_detokenizer=True)
for graph, name in zip(converted, ("tokenizer", "detokenizer"), strict=True):
    openvino.save_model(graph, folder / f"openvino_{name}.xml")
