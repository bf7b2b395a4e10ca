"""The child process of a conversion. It imports nothing of Tensorgate, which its Python may not have.

`check ARCHITECTURE` prints ready, missing or unknown. `trace` takes the arguments of `tracer.convert`.
Other arguments are those of `optimum-cli`.
"""

import os
import runpy
import sys
import threading
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path


def check(architecture: str) -> str:
    needed = ["optimum", "optimum.intel", "torch", "nncf", "openvino_tokenizers"]
    library = "diffusers" if architecture.endswith("Pipeline") else "transformers"
    if not all(map(find_spec, [library, *needed] + ["timm"] * architecture.startswith("Timm"))):
        return "missing"
    # Without its own code, a model may load as a stock one with weights left random, and answer nonsense.
    return "ready" if architecture in dir(import_module(library)) else "unknown"


def export() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if sys.argv[1] == "trace":
        runpy.run_path(str(Path(__file__).with_name("tracer.py")))["convert"](*sys.argv[2:])
    else:
        import_module("optimum.commands.optimum_cli").main()


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
    if not any(argument.startswith("--dataset") for argument in sys.argv):
        os.environ["HF_HUB_OFFLINE"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    if sys.argv[1] == "check":
        print(check(sys.argv[2]))
    else:
        export()
