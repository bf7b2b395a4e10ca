"""Measures Tensorgate beside other inference servers. See README.md in this folder."""

import os
import sys
from pathlib import Path

CACHE = Path(__file__).resolve().parent.parent / ".bench"
CORES = len(os.sched_getaffinity(0))

# Set before any runtime is imported, and inherited by every server that we start.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true")
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


class BenchmarkError(Exception):
    """A contender could not be measured: it is not installed, did not start, or answered wrongly."""
