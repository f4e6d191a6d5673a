"""`--replicas`: a Ray of our own, which stays on this machine and talks to no one."""

import contextlib
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from fusewright.runtime.checks import Checks
from fusewright.server.settings import Settings

_APP_NAME = "fusewright"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


def run_replicas(
    source: str, settings: Settings, loading: dict[str, Any], replicas: int, address: tuple[str, int],
    on_ready: Callable[[], None],
) -> None:  # fmt: skip
    """Serve until a signal, and then let the open requests finish."""
    check, gpus = Checks("serve"), torch.cuda.device_count()
    check.integer("replicas", replicas, 1)
    device = {"auto": "cuda" if gpus else "cpu"}.get(loading["device"], loading["device"])
    check.choice("with replicas, device", device, ("auto", "cuda", "cpu"))
    if device == "cuda" and replicas > gpus:  # or Ray would wait for more
        check.fail("replicas", f"be at most the number of GPUs, {gpus}", replicas)

    with local_ray():
        from ray import serve

        from fusewright.server.ray_app import application

        serve.start(http_options={"host": address[0], "port": address[1]}, logging_config=_QUIET)
        try:
            serve.run(application(source, settings, loading | {"device": device}, replicas), name=_APP_NAME)
        except RuntimeError as error:
            [status] = serve.status().applications[_APP_NAME].deployments.values()
            cause = (status.message or str(error)).strip().splitlines()[-1]  # of the replica's traceback
            raise ValueError(f"a replica could not start: {cause}") from None
        stopped = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopped.set())
        on_ready()
        stopped.wait()
        serve.delete(_APP_NAME)


@contextlib.contextmanager
def local_ray() -> Iterator[Any]:
    """Ray reads these variables when it is imported, so it must not have been yet."""
    os.environ |= {
        "RAY_USAGE_STATS_ENABLED": "0",
        # On Linux too: listen on loopback, and not on the address that a route to a public host has.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",  # or any user of this machine could run code in the cluster
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    import ray
    from ray._private import node, ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("Ray was imported before it could be confined to this machine")
    # Ray's API server asks three clouds' metadata services where it is, even with the dashboard and usage
    # statistics off. No setting stops that, and Serve does not need the process. Looking for TPUs asks too.
    with mock.patch.object(node.Node, "start_api_server"):
        context = ray.init("local", include_dashboard=False, resources={"TPU": 0}, logging_level="WARNING")
    try:
        yield context
    finally:
        ray.shutdown()
