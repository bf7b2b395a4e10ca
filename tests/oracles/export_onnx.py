"""Runs beside Optimum: exports each model of a JSON list of [folder, task, destination] to ONNX."""

import json
import sys

from optimum.exporters.onnx import main_export

for folder, task, destination in json.loads(sys.argv[1]):
    main_export(folder, destination, task, do_validation=False)
