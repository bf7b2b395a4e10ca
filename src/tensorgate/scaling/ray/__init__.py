"""Runs servables in Ray Serve replicas, behind a front that keeps the protocols and the versions.

The `front` works out each version's `placement`, has the cluster's `deployer` deploy it, and serves a remote
servable whose `channel` leads to a `replica`. Streams also use the `relay`. Ray Serve does the scheduling.

This module imports nothing, since Ray reads its environment when it is imported; see `connection`.
"""
