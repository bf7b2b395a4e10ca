"""The one actor in a cluster that deploys what the fronts want, and deletes what none of them does."""

import logging
import os
import threading
import time
from typing import Any, NamedTuple

import ray
from ray import serve

from tensorgate.scaling.ray.placement import PREFIX, ApplicationStatus
from tensorgate.scaling.ray.replica import Replica

log = logging.getLogger("ray.serve")

DEPLOYMENT = "replica"
ABSENT_S = float(os.environ.get("TENSORGATE_RAY_ABSENT_SECONDS", 60))
"""A front that is silent this long has died. One that restarts sooner finds its replicas still running."""
SWEEPS = 6
"""In that time. Silence is counted in them, so that time for which the deployer stalled does not count."""
FRESH_S = 0.5
"""Serve's status costs more than all else here, so one answer does for all the fronts that ask this soon."""
REDEPLOY_S = 60.0
"""Serve gives up for good on a deployment that never started, so one that is still wanted is made anew."""


class Application(NamedTuple):
    """What a front wants deployed: the options of `serve.deployment`, and a pickled `ReplicaSpec`."""

    options: dict[str, Any]
    packed_spec: bytes


class Deployer:
    """The actor that makes Serve's applications match what the fronts want.

    Fronts repeat all that they want every second, so it has no state that a restart could lose.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fronts: dict[str, tuple[int, dict[str, Application]]] = {}
        """By front, with the number of the sweep at which it was last heard."""
        self._refusals: dict[str, str] = {}
        self._known: set[str] = set()
        """The applications that a front has asked this deployer for."""
        self._sweeps = 0
        self._status: dict[str, Any] = {}
        self._fresh_until = 0.0
        threading.Thread(target=self._sweep, daemon=True).start()

    def want(self, front: str, wanted: dict[str, Application]) -> dict[str, ApplicationStatus]:
        with self._lock:
            self._fronts[front] = self._sweeps, wanted
            self._known |= wanted.keys()
            applications = self._applications()
            for name in wanted.keys() - applications.keys() - self._refusals.keys():
                try:
                    self._deploy(name, wanted[name])
                except Exception as error:  # the front's other models must still hear of their health
                    log.exception("deploying %r failed", name)
                    self._refusals[name] = f"Ray could not deploy it: {error!r}"
            self._delete_unwanted(applications)
            return {name: self._health(name, applications.get(name)) for name in wanted}

    def _applications(self) -> dict[str, Any]:
        if time.monotonic() >= self._fresh_until:
            self._status = serve.status().applications
            self._fresh_until = time.monotonic() + FRESH_S
        return self._status

    def _deploy(self, name: str, wanted: Application) -> None:
        self._fresh_until = 0.0
        serve.start(proxy_location="Disabled")  # unless it runs already; a front has its own port
        try:
            deployment: Any = serve.deployment(Replica, name=DEPLOYMENT, **wanted.options)
            target = serve.RunTarget(deployment.bind(wanted.packed_spec), name, route_prefix=None)
        except (TypeError, ValueError) as error:
            self._refusals[name] = f"Ray refuses its settings: {error}"
        else:
            serve.run_many(
                [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
            )

    def _health(self, name: str, application: Any) -> ApplicationStatus:
        if name in self._refusals:
            return ApplicationStatus(failed=True, message=self._refusals[name])
        if application is None or application.status == "DELETING":
            return ApplicationStatus(message="it is being deployed")
        deployment = application.deployments.get(DEPLOYMENT)
        return ApplicationStatus(
            deployment.replica_states.get("RUNNING", 0) if deployment else 0,
            application.status == "RUNNING",
            application.status == "DEPLOY_FAILED",
            (deployment and deployment.message) or application.message,
        )

    def _delete_unwanted(self, applications: dict[str, Any]) -> None:
        wanted = {name for _, names in self._fronts.values() for name in names}
        heard_from_all = self._sweeps > SWEEPS
        for name, application in applications.items():
            ours = name in self._known or (heard_from_all and name.startswith(PREFIX))
            health, age_s = self._health(name, application), time.time() - application.last_deployed_time_s
            stuck = health.failed and not health.running and age_s > REDEPLOY_S
            if ours and (stuck or name not in wanted) and application.status != "DELETING":
                self._fresh_until = 0.0
                serve.delete(name, _blocking=False)
        self._known &= wanted | applications.keys()
        self._refusals = {name: why for name, why in self._refusals.items() if name in wanted}

    def _sweep(self) -> None:
        while True:
            time.sleep(ABSENT_S / SWEEPS)
            try:
                with self._lock:
                    self._forget_the_silent()
            except Exception:
                log.exception("looking for deployments that no front wants failed")

    def _forget_the_silent(self) -> None:
        self._sweeps += 1
        self._refusals.clear()  # the cause may have passed, so what is still wanted is tried again
        for front, (heard, wanted) in list(self._fronts.items()):
            if self._sweeps - heard > SWEEPS:
                del self._fronts[front]
                if wanted:
                    log.warning("front %s has been silent for %g s; releasing %s", front, ABSENT_S, [*wanted])
        applications = self._applications()
        self._delete_unwanted(applications)
        if (
            self._sweeps > SWEEPS
            and not self._fronts
            and not any(name.startswith(PREFIX) for name in applications)
        ):
            ray.kill(find())


def find() -> Any:
    """The cluster's deployer, started on the head node if there is none."""
    actor: Any = ray.remote(Deployer)
    return actor.options(
        name="keeper",
        namespace="tensorgate",
        get_if_exists=True,
        lifetime="detached",
        max_restarts=-1,
        num_cpus=0,
        resources={"node:__internal_head__": 0.001},
    ).remote()
