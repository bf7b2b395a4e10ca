"""Language models: what every engine shares, and the engine on OpenVINO.

`serving` admits a request and streams its answer, `prompting` makes its prompts, and `choice` makes text
of its tokens. On OpenVINO, `loading` picks the kind of `exported` model, and `batching` runs its requests.
GenAI's steps hold the interpreter's lock, so each model is loaded in a process of its own.
"""
