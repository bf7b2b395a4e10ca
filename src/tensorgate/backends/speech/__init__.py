"""Speech models: Whisper, which writes speech down, and the synthesizers, which speak a text.

Each is loaded in a process of its own, since FFmpeg's decoders and eSpeak NG read whatever clients send.
"""
