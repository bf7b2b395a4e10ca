"""What every other package shares: tensors, servables, tasks, scheduling and metrics."""

import os
import sys

# ONNX Runtime and OpenVINO report home unless stopped before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
