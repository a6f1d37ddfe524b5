"""Joins a Ray cluster with the project's files, and turns Ray's errors into messages for users."""

import logging
import os
import signal
import socket
import threading
import time
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from afterrun.errors import AfterrunError
from afterrun.project.settings import Project
from afterrun.replay.sandbox.providers import matching_variables
from afterrun.store.database import StorageFault

RETRIES = 3
"""How often work is tried again after its process or node died."""
PATIENCE_SECONDS = 30
"""How long work may wait for a free CPU before the user is warned."""
_NOT_SHIPPED = [".afterrun", ".git", ".venv", "venv", "__pycache__"]

log = logging.getLogger(__name__)


class ClusterFault(StorageFault):
    """The cluster lost some work or never began it. The work itself raised nothing."""


class WorkLost(ClusterFault):
    """The work's process or node failed, so another try may succeed."""


class Unreachable(WorkLost):
    """The work's actor does not answer now, but may later."""


def join(address: str, project: Project) -> int:
    """Connect to the cluster, send it the project's folder, and return its number of CPUs."""
    _check_address(address)
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        with warnings.catch_warnings(action="ignore"):
            ray.init(
                address,
                runtime_env={"working_dir": str(project.root), "excludes": _excludes(project)},
                logging_level=logging.CRITICAL,
                log_to_driver=False,
            )
    except Exception as error:
        raise ClusterFault(
            f"cannot join the Ray cluster at {address}: {_brief_cause(error)}. Run this on one of "
            "its nodes, with the same Python and Ray."
        ) from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's handler would skip our cleanup.
    if not (cpus := int(ray.cluster_resources().get("CPU", 0))):
        raise ClusterFault(f"the Ray cluster at {address} has no CPUs. Start a node that has.")
    return cpus


def leave() -> None:
    ray.shutdown()


def results(jobs: list[Any], stop: threading.Event) -> list[Any]:
    """Wait for Ray's jobs and return their results.

    An error of the work is raised as it is. A failure of the cluster, or `stop`, raises
    ClusterFault.
    """
    left, moved_at = jobs, time.monotonic()
    try:
        while left:
            if stop.is_set():
                raise ClusterFault("it was stopped.")
            done, left = ray.wait(left, num_returns=len(left), timeout=0.5)
            if done:
                moved_at = time.monotonic()
            elif time.monotonic() - moved_at > PATIENCE_SECONDS and not _has_free_cpu():
                log.warning("still waiting for the Ray cluster, which has no free CPU")
                moved_at = float("inf")
        return list(ray.get(jobs))
    except RayTaskError as error:
        if isinstance(error.cause, AfterrunError):
            raise error.cause from None
        if isinstance(error.cause, ImportError | RuntimeError | RayError):
            raise ClusterFault(_failure_message(error.cause)) from None
        raise error.cause from None
    except ActorUnavailableError as error:
        raise Unreachable(_failure_message(error)) from None
    except RayError as error:
        raise WorkLost(_failure_message(error)) from None


class NodeConfig:
    """What a node needs besides the project's files: the release, variables and import paths.

    It is sent with the work and not with Ray's settings, so that secrets stay out of Ray's logs.
    `patterns` names the environment variables to take along, and `variables` are more to set.
    """

    def __init__(
        self, project: Project, patterns: list[str], variables: dict[str, str] | None = None
    ) -> None:
        self._release = version("afterrun")
        self._variables = (variables or {}) | matching_variables(os.environ, patterns)
        paths = [Path(p).resolve() for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
        self._paths = [p.relative_to(project.root) for p in paths if p.is_relative_to(project.root)]

    def unpack(self) -> Project:
        """Apply this on a node, and return the node's copy of the project."""
        if (own := version("afterrun")) != self._release:
            raise ClusterFault(f"a node has Afterrun {own}, not {self._release}. Match them.")
        project = Project(Path.cwd())
        paths = [str(project.root / path) for path in self._paths]
        paths += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        os.environ.update(self._variables, PYTHONPATH=os.pathsep.join(dict.fromkeys(paths)))
        return project


def _excludes(project: Project) -> list[str]:
    lake = Path(project.lake() or "")
    inside = [f"/{lake.relative_to(project.root)}"] if lake.is_relative_to(project.root) else []
    return _NOT_SHIPPED + inside


def _check_address(address: str) -> None:
    """Raise unless something listens at the address.

    Ray would try a closed port for many minutes.
    """
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme not in ("", "ray") or not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), 10).close()
    except ValueError:
        raise AfterrunError(
            f"--ray {address} is not the address of a cluster. Give HOST:PORT, as `ray start` "
            "prints it, or auto."
        ) from None
    except OSError as error:
        raise ClusterFault(
            f"no Ray cluster answers at {address}: {error.strerror or error}. "
            "Start one with `ray start --head`."
        ) from None


def _has_free_cpu() -> bool:
    return bool(ray.available_resources().get("CPU"))


def _failure_message(error: BaseException) -> str:
    return (
        f"the Ray cluster could not do the work: {_brief_cause(error)}. Check that its nodes are "
        "up, have memory to spare, and have the extra `scale` and the project's libraries."
    )


def _brief_cause(error: BaseException) -> str:
    """Return the one line of a long Ray error that names its cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    named = [line for line in lines if "Error:" in line]
    return (named[-1] if named else lines[0] if lines else type(error).__name__)[:300].rstrip(".")
