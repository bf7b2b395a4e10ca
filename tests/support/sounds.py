"""A recording, and a way to save samples in any format.

spanish.mp3 is eSpeak NG 1.51 (`-v es -s 130`) reading "Buenos días. Tengo una casa y un perro. Muchas
gracias."
"""

import io
from pathlib import Path

import av
import numpy as np

from tensorgate.backends.speech import sound

SPANISH = (Path(__file__).parents[1] / "speech/spanish.mp3").read_bytes()
SAMPLES = sound.decode(SPANISH)


def encoded(samples, container="wav", codec="pcm_f32le", rate=sound.RATE, channels=1):
    layout = {1: "mono", 2: "stereo"}[channels]
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(samples, (channels, 1)), "fltp", layout)
        frame.sample_rate = sound.RATE
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
