"""One launcher for each server. `programs/` holds the code that runs inside the peers."""

from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")


def kserve_ready(*models: str) -> list[str]:
    """Some servers report ready before they have found their models, so each model is asked too."""
    return ["/v2/health/ready", *(f"/v2/models/{name}/ready" for name in models)]
