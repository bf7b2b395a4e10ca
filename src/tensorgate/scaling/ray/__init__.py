"""Runs servables in Ray Serve replicas, behind a front that keeps the protocols and the versions.

In the front, `front` turns each version into a `plans.Plan`, has the cluster's `keeper` deploy it, and
serves a `remote` stand-in, whose calls take a `route` to a `replica`. Ray Serve does the scheduling.

This module imports nothing, since Ray reads its environment when it is imported; see `connection`.
"""
