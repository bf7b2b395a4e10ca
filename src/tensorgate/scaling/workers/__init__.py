"""`--workers N`: several processes serve one port, and look like one server.

The parent takes no requests. It runs the server's one `Repository`, so it alone reads the sources and decides
what serves. Each worker is a whole server that loads and routes as it is told.

    parent        starts the workers, replaces those that die, and answers their calls
    pool          the workers as the repository's replicas, and the models that they share
    worker        the other process
    monitoring    one set of metrics, and one log
    ports         sharing them, and rescuing a dead worker's queue of connections
"""

from tensorgate.scaling.workers.parent import serve
from tensorgate.scaling.workers.worker import WorkerSettings

__all__ = ["WorkerSettings", "serve"]
