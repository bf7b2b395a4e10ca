"""Tells from names alone which GGUF files are models, and which other files belong to each."""

import re
from collections.abc import Collection, Iterable

from tensorgate.backends import Listing, Match

TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json")
"""Beside a model, these override the chat template that it has inside."""

_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
_NOT_THE_FAMILY = re.compile(
    r"-\d{5}-of-\d{5}|(?<![a-z0-9])(?:mmproj|ggml|model|gguf|ud|i1|b?fp?(?:16|32)|mxfp4|[it]?q\d(?:_[a-z0-9]+)*)"
    r"(?![a-z0-9])|[-_.]"
)
_PREFERRED_PROJECTORS = (r"(?<!b)fp?16", "f32", "bf16", "")


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def models(names: Iterable[str]) -> list[str]:
    """A projector is no model, and a split model goes by its first file."""
    return [
        name
        for name in names
        if is_gguf(name) and not is_projector(name)
        if not (shard := _SHARD.fullmatch(name)) or int(shard["number"]) == 1
    ]


def detect(listing: Listing) -> list[Match]:
    """Any file that is named matches, so that its load says what is wrong with it."""
    found = filter(is_gguf, listing.files) if listing.named else models(listing.files)
    return [Match(name, 20, weights=tuple(companions(name, listing.files))) for name in found]


def is_projector(name: str) -> bool:
    return is_gguf(name) and "mmproj" in name.rpartition("/")[2].lower()


def shards(name: str) -> list[str]:
    """All the files of a split model, in order. Empty for a model that is one file."""
    if not (shard := _SHARD.fullmatch(name)):
        return []
    numbers = range(1, int(shard["count"]) + 1)
    return [f"{shard['stem']}-{number:05}-of-{shard['count']}.gguf" for number in numbers]


def projector(name: str, beside: Collection[str]) -> str | None:
    """The one whose name is the model's, but for `mmproj` and the precision.

    A name that says no more, such as `mmproj-F16.gguf` or `model.gguf`, fits where that leaves no doubt.
    """
    family, projectors = _family(name), sorted(filter(is_projector, beside))
    fitting = [each for each in projectors if _family(each) == family]
    if not fitting and {_family(each) for each in models(beside)} <= {family}:
        alike = len({_family(each) for each in projectors}) == 1
        fitting = [each for each in projectors if not _family(each) or (alike and not family)]
    return next(
        (each for tag in _PREFERRED_PROJECTORS for each in fitting if re.search(tag, each.lower())), None
    )


def companions(name: str, beside: Collection[str]) -> list[str]:
    """Those of the names `beside` a file that its load reads too. Empty if it is not a GGUF file."""
    if not is_gguf(name):
        return []
    wanted = {*shards(name), projector(name, beside), *TEMPLATE_FILES} - {name}
    return [each for each in beside if each in wanted]


def _family(name: str) -> str:
    return _NOT_THE_FAMILY.sub("", name.lower())
