"""Amounts of memory, as people write them."""

import re

from tensorgate.errors import ConfigError, brief

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Bytes. As in Kubernetes, `G` and `GB` are powers of 1,000, and `Gi` and `GiB` of 1,024."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise ConfigError(f"{brief(size)} is not a size; expected one such as 512MiB, 4GiB or 1.5GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)
