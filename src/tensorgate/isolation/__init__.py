"""Runs servables in other processes, where their crashes and hangs harm nothing else.

A `channel` calls the methods of an object in another process. A `link` is the channel within one host, made
of `frames`. A `supervisor` keeps a `resident` object alive in a child. Those suit any object. `remote` adds
the one host and the one remote servable, and `leases` lets a child call the models of its parent.
"""

from contextlib import ExitStack
from functools import partial

from tensorgate.config.specs import Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Leaser, Servable
from tensorgate.isolation.leases import LeaseService, RemoteLeaser
from tensorgate.isolation.link import Link
from tensorgate.isolation.remote import FIRST, Build, RemoteServable, RemoteState, ServableHost
from tensorgate.isolation.supervisor import Supervisor


def spawn(
    build: Build, spec: Spec, stats: Stats, pool: ThreadPool, lease: Leaser, resources: ExitStack
) -> Servable:
    """The servable that `build` makes in a supervised child of its own.

    `build` must be picklable. The servable takes over `resources`, and closes them once the child has ended.
    """
    state = RemoteState(stats, {"isolation": "a process of its own"})
    supervisor = Supervisor(
        f"model {spec.name!r}",
        partial(_host, build, (stats.name, stats.version, stats.kind), pool.budget),
        spec.give_up_s,
        partial(LeaseService, lease),
        lambda reports: state.update(reports[FIRST]),
    )
    resources.callback(supervisor.close)
    return RemoteServable(lambda: supervisor.link, FIRST, state, resources.pop_all().close)


def _host(build: Build, identity: tuple[str, int, str], threads: int, link: Link) -> ServableHost:
    return ServableHost.of(build, Stats(*identity), threads, RemoteLeaser(link))
