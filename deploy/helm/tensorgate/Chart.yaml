apiVersion: v2
name: tensorgate
description: An inference server for ONNX, OpenVINO, TensorFlow and language models
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
