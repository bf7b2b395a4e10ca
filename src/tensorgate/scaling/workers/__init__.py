"""`--workers N`: several processes serve one port, and look like one server.

Each worker is a whole server with an engine of its own. Their parent takes no requests. It keeps them alive,
and owns whatever must exist once. A worker reaches it through a `Link`, at a `Desk`.

    parent, worker    the two kinds of process
    ports             sharing them, and rescuing a dead worker's queue of connections
    files             sources and buckets, which only the parent reads
    commons           stateful and generative models, which only the parent loads
    changes           admin calls, in one order for all
    decisions         rollouts, which the leader of the `roster` judges for all
    sums, census      one set of metrics, of the models and of the processes
    logs              one log
"""

import sys
from functools import partial

from tensorgate.engine import ServerCore
from tensorgate.errors import ConfigError
from tensorgate.scaling.workers.parent import Parent
from tensorgate.scaling.workers.plan import Plan
from tensorgate.scaling.workers.threads import all_have_ended
from tensorgate.server.lifecycle import CLOSE_WAIT_S, exit_with_work_in_progress, until_signalled

__all__ = ["Plan", "serve"]


def serve(engine: ServerCore, plan: Plan) -> None:
    """Serve until SIGTERM or SIGINT. `engine` is never started: it lends its sources, stores and builder."""
    if sys.platform != "linux":
        raise ConfigError("--workers needs Linux, whose kernel spreads a port's connections over processes")
    if plan.settings.shared_memory:
        raise ConfigError(
            "--shared-memory cannot be used with --workers, because only the worker that registered "
            "a region would know it; drop one of the two"
        )
    if plan.threads is not None and plan.threads < plan.workers:
        raise ConfigError(
            f"--threads {plan.threads} is shared by {plan.workers} workers, and each needs one; "
            "raise --threads or lower --workers"
        )
    if not (until_signalled(engine, partial(Parent.run, engine, plan)) and all_have_ended(CLOSE_WAIT_S)):
        exit_with_work_in_progress()
