"""The image processors of Transformers that we can follow, and what each does where its file says nothing."""

import re
from collections.abc import Mapping
from typing import Any

PREPROCESSOR = "preprocessor_config.json"
BILINEAR, BICUBIC = 2, 3

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_CROPPED = {"size": {"shortest_edge": 224}, "default_to_square": False, "do_center_crop": True}
_MOBILENET = _CROPPED | {"size": {"shortest_edge": 256}, "resample": BILINEAR}
_DETR = IMAGENET | {
    "size": 800,
    "max_size": 1333,
    "default_to_square": False,
    "resample": BILINEAR,
    "do_pad": True,
}

DEFAULTS: dict[str, Mapping[str, Any]] = {
    "Beit": {},
    "Bit": _CROPPED | _OPENAI,
    "CLIP": _CROPPED | _OPENAI,
    "ConditionalDetr": _DETR,
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 224 / 256},
    "DeformableDetr": _DETR,
    "DeiT": {"size": 256, "do_center_crop": True},
    "Detr": _DETR,
    "DINOv3ViT": IMAGENET | {"resample": BILINEAR},
    "EfficientNet": {"size": 346, "crop_size": 289, "include_top": True},
    "Levit": _CROPPED | IMAGENET,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": _CROPPED | {"crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": _CROPPED | IMAGENET | {"crop_pct": 0.9},
    "RTDetr": _DETR | {"size": {"height": 640, "width": 640}, "do_normalize": False, "do_pad": False},
    "Segformer": IMAGENET | {"size": 512, "resample": BILINEAR},
    "Siglip": {"size": {"height": 224, "width": 224}, "default_to_square": False},
    "ViT": {"resample": BILINEAR},
    "Yolos": _DETR,
}
"""By family, where they differ from those of `preprocessing.Settings`. Other models borrow these."""
DETECTORS = ("ConditionalDetr", "DeformableDetr", "Detr", "RTDetr", "Yolos")


def family_of(settings: Mapping[str, Any]) -> str:
    """The name of the processor's class, without the ending that has changed between releases."""
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(name))
