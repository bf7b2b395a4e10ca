"""Streams frames of two moving squares through the graph, and saves the annotated ones as a GIF."""

import argparse
from queue import SimpleQueue

import numpy as np
import tritonclient.grpc as triton
from PIL import Image

FRAMES = 40


def frame(number: int) -> np.ndarray:
    pixels = np.full((384, 384, 3), 40, np.uint8)
    left = 12 + 7 * number
    pixels[48:120, left : left + 72] = (255, 0, 0)
    pixels[264:336, 312 - left : 384 - left] = (0, 0, 255)
    return pixels


def annotate(address: str) -> list[np.ndarray]:
    replies = SimpleQueue()
    with triton.InferenceServerClient(address) as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        for number in range(FRAMES):
            pixels = frame(number)
            tensor = triton.InferInput("frame", pixels.shape, "UINT8").set_data_from_numpy(pixels)
            client.async_stream_infer("graph-detection", [tensor], parameters={"OVMS_MP_TIMESTAMP": number})
        frames = []
        for _ in range(FRAMES):
            if isinstance(reply := replies.get(), Exception):
                raise reply
            frames.append(reply.as_numpy("annotated"))
    return frames


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--address", default="127.0.0.1:8000")
    flags.add_argument("--output", default="annotated.gif")
    chosen = flags.parse_args()
    first, *rest = map(Image.fromarray, annotate(chosen.address))
    first.save(chosen.output, save_all=True, append_images=rest, duration=50, loop=0)
    print(f"Wrote {1 + len(rest)} frames to {chosen.output}")
