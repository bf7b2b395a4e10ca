"""Goes on with a chat about a picture, on Transformers: picture_oracle.py FOLDER PICTURE TOKENS TURN...

It runs in the environment that converts models, which has Pillow too.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from PIL import Image

# By any shorter name, it asks for torchvision, which it does not use.
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

folder, picture, length, *turns = sys.argv[1:]
torch.set_num_threads(1)
model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
processor = transformers.Idefics3Processor(
    Idefics3ImageProcessorPil.from_pretrained(folder, size={"longest_edge": 1024}),
    transformers.AutoTokenizer.from_pretrained(folder),
    json.loads(Path(folder, "processor_config.json").read_bytes())["image_seq_len"],
    json.loads(Path(folder, "chat_template.json").read_bytes())["chat_template"],
)
messages = [
    {"role": "assistant" if number % 2 else "user", "content": [{"type": "text", "text": text}]}
    for number, text in enumerate(turns)
]
messages[0]["content"].insert(0, {"type": "image"})
prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
inputs = processor(text=prompt, images=[Image.open(picture)], return_tensors="pt")
found = model.generate(**inputs, max_new_tokens=int(length), output_logits=True, return_dict_in_generate=True)
read = inputs["input_ids"].shape[1]
answer = {
    "text": processor.decode(found.sequences[0, read:], skip_special_tokens=True),
    "prompt_tokens": read,
    "logprobs": torch.cat(found.logits).log_softmax(-1).max(-1).values.tolist(),
}
json.dump(answer, sys.stdout)
