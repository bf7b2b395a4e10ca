"""Undoes two ways in which OpenVINO GenAI's Z-Image departs from Diffusers'."""

from pathlib import Path

CAPTION_MULTIPLE = 32
"""The model pads a prompt to this, which GenAI does only within `max_sequence_length`."""


def link_tokenizer(source: Path, copy: Path) -> None:
    """Make `copy` the tokenizer of `source`, but with `enable_thinking` true in its chat template.

    GenAI passes false, as for FLUX.2, and that adds an empty thought to every prompt.
    """
    copy.mkdir()
    for file in source.iterdir():
        if file.suffix in (".xml", ".jinja") or file.name in ("tokenizer_config.json", "chat_template.json"):
            (copy / file.name).write_bytes(file.read_bytes().replace(b"enable_thinking", b"true"))
        else:
            (copy / file.name).symlink_to(file.absolute())


def guidance(scale: float) -> float:
    """Diffusers measures it from the prompt's prediction, and GenAI from that for no prompt."""
    return scale + 1 if scale > 0 else 0
