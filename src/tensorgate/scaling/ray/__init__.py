"""Runs servables in Ray Serve replicas, behind a front that keeps the protocols and the versions.

The `front` works out each version's `placement`, has the cluster's `deployer` deploy it, and serves a remote
servable. Its `channel` has a `router` choose a `link` to a `replica`, whose end of the links is `fronts`.
Ray Serve places, scales and replaces the replicas, and carries no calls.

This module imports nothing, since Ray reads its environment when it is imported; see `connection`.
"""
