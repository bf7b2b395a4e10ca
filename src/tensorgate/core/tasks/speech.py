"""The tasks of speech models, from speech to text and back: what each is asked, and what it answers."""

from typing import Literal, NamedTuple

from tensorgate.core.tasks import Task


class Recording(NamedTuple):
    audio: bytes
    """A whole audio file."""
    translate: bool = False
    language: str | None = None
    """The one spoken, as a code such as `de`. None detects it."""
    prompt: str = ""
    temperature: float = 0.0
    seed: int | None = None
    segments: bool = False
    words: bool = False
    """Which times to find."""


class Word(NamedTuple):
    word: str
    start: float
    end: float


class Segment(NamedTuple):
    """A stretch of speech. The fields from `seek` on describe the 30-second window in which it was found."""

    text: str
    start: float
    end: float
    tokens: list[int]
    seek: int
    """Where the window begins, in hundredths of a second."""
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Transcript(NamedTuple):
    text: str
    language: str
    seconds: float
    segments: list[Segment]
    words: list[Word]


def _audio_size(recording: Recording) -> int:
    return len(recording.audio)


TRANSCRIBE: Task[Recording, str | Transcript] = Task(
    "speech2text", Recording, Transcript, streams=True, route="/v1/audio/transcriptions", size=_audio_size
)
"""Its stream has the pieces of the text, and then the whole `Transcript`."""


AudioFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]
MAX_SPOKEN_CHARACTERS = 4096


class Utterance(NamedTuple):
    """A text to speak. Each None leaves the choice to the model."""

    text: str
    voice: str | None = None
    language: str | None = None
    speed: float = 1.0
    format: AudioFormat | None = None
    streamed: bool | None = None
    """Whether the file comes a sentence at a time. If so, its header cannot state its length."""


class Audio(NamedTuple):
    """The next bytes of an audio file."""

    data: bytes
    format: AudioFormat


SPEAK: Task[Utterance, Audio] = Task("text2speech", Utterance, Audio, streams=True, route="/v1/audio/speech")
"""The pieces of its stream join to one file. `Description.info["voices"]` has the voices as keys."""
