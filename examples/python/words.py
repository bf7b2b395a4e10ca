import time
from collections.abc import Iterator

SLOTS = 16  # it mostly waits, and its calls share nothing


def predict(text: str, pause: float = 0.3) -> Iterator[str]:
    for word in text.split():
        yield word
        time.sleep(min(pause, 1.0))
