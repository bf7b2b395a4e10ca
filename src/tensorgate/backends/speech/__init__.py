"""Whisper models, which transcribe speech or translate it into English.

Each is loaded in a process of its own, since FFmpeg's decoders read whatever clients send.
"""
