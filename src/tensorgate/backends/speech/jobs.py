"""What the server and a speech model's process say to each other."""

from typing import NamedTuple


class Recording(NamedTuple):
    audio: bytes
    """A whole audio file."""
    translate: bool = False
    language: str | None = None
    """The one spoken, as a code such as `de`. None detects it."""
    prompt: str = ""
    temperature: float = 0.0
    segments: bool = False
    words: bool = False
    """Which times to find."""


class Span(NamedTuple):
    text: str
    start: float
    end: float


class Transcript(NamedTuple):
    text: str
    language: str
    seconds: float
    segments: list[Span]
    words: list[Span]
