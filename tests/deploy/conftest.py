import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def program():
    """Finds a program beside this Python or on PATH, or skips the test."""

    def find(name):
        found = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
        return found or pytest.skip(f"{name} is not installed")

    return find
