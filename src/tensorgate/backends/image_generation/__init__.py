"""Diffusion models on OpenVINO GenAI, which make pictures from text and from other pictures.

Each is loaded in a process of its own, since a request can take all memory and brings files to decode.
"""
