"""Decides where and with what company each request runs."""
