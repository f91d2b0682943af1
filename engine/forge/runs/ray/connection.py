"""Joins a Ray cluster, or starts one on this machine."""

import logging
import os
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from unittest.mock import patch

from forge.core.errors import Problem, UsageError, missing_extra
from forge.pipeline.config import Config
from forge.runs.ray.access import KeylessSettings
from forge.runs.scheduler import Scheduler

LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Whatever its name says, this is what keeps Ray on 127.0.0.1 on every platform. It is read on import."""
_CONNECT_SECONDS = 10
_HINT = "Give local, auto, or the head node's HOST:PORT, and run forge on a node of the cluster."


@contextmanager
def connected(address: str, calls_of: Config | None = None) -> Iterator[Scheduler]:
    """The workers themselves call the endpoints of `calls_of`."""
    keyless = KeylessSettings.of(calls_of) if calls_of else None
    if find_spec("ray") is None:
        if sys.version_info >= (3, 15):
            hint = "Ray has no build for this Python yet. Install forge and its 'ray' extra with Python 3.14."
            raise UsageError(Problem("--ray needs Python 3.14", hint=hint))
        raise missing_extra("ray", "--ray")
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_COLOR_PREFIX": "0"}
    if address == "local":
        # Without a token, any user of this machine could run code through the cluster.
        variables |= LOOPBACK_ONLY | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    elif address != "auto":
        _check_listening(address)
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, variables))
        import ray

        from forge.runs.ray.driver import RayScheduler

        stack.callback(ray.shutdown)
        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            with without_api_server():
                ray.init(address, include_dashboard=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray raises a bare Exception when a node is slow to start.
            raise UsageError(Problem(f"--ray {address}: {error}", hint=_HINT)) from None
        if signal.getsignal(signal.SIGTERM) is not on_terminate:
            signal.signal(signal.SIGTERM, on_terminate)
        yield RayScheduler(keyless)


@contextmanager
def without_api_server() -> Iterator[None]:
    """Even with the dashboard and usage reports off, that process asks cloud metadata addresses where it is.

    Ray has no setting that leaves it out.
    """
    with patch("ray._private.node.Node.start_api_server"):
        yield


def _check_listening(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(Problem(f"--ray {address}: this is not a cluster's address", hint=_HINT))
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UsageError(Problem(f"--ray {address}: {error.strerror or error}", hint=_HINT)) from None
