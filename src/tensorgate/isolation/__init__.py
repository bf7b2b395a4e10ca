"""Runs models in other processes, where their crashes and hangs harm nothing else.

A `channel` calls the methods of an object in another process. A `link` is the channel within one host, made
of `frames`. A `supervisor` keeps a `resident` object alive in a child. Those suit any object. `remote` adds
a servable behind a channel, and `leases` lets a child call the models of its parent. Such a servable runs
on one of the `watched_pools`, by which its host notices a hang.

Containment is built on them. The `pool` places each model in a runner process, which is a `runner_process`
to the server and a `runner_host` inside. Batches cross in a `pipe`. `contained` is what the engine calls,
and `recovery` decides what becomes of the calls that a crash has cut off.
"""
