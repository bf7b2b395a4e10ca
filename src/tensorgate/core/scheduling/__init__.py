"""Decides on which thread, when and in which batch each request runs. Start with `model.Model`."""
