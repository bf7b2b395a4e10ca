"""Fuzzes Tensorgate's own parsers in process, and its REST API on loopback. See README.md in this folder."""
