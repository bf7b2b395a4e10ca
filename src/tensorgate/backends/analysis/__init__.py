"""What a model's graph proves about it: whether requests may share a batch, and whether its work is fixed.

`onnx_graph` and `openvino_graph` translate a model into one `Graph`, in ONNX's vocabulary. `traits` walks it
with symbolic shapes (`sizes`), and asks the table in `operators` what each node does to them. `hazards`
decides whether a request could harm the process that runs the model.
"""
