"""Starting or joining Ray, quietly and without a word to any other host."""

import logging
import os
import signal
import socket
import threading
import warnings
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar
from urllib.parse import urlsplit

from gradscope.base import machine
from gradscope.base.errors import GradscopeError, missing_extra
from gradscope.base.messages import Message, Option
from gradscope.models.runtime import without_stderr
from gradscope.store.target import Stopped

Setting = TypeVar("Setting")

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this works everywhere. Ray then binds to the loopback address, where it
    # would look up its route to a public DNS server and listen on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def import_ray(address: str | None) -> Any:
    """Import Ray, and see that something listens at the address: Ray would try for minutes."""
    try:
        import ray
    except ImportError as error:
        option = Message.of([Option("ray" if address else "workers")])
        raise missing_extra(option, "ray", "ray") from error
    if address and ray.is_initialized():
        if address not in ("auto", ray.get_runtime_context().gcs_address):
            raise GradscopeError(
                f"this process is connected to another Ray cluster than {address}.\n"
                "Pass ray='auto' to use that one, or call ray.shutdown() first."
            )
    elif address and address != "auto":
        _knock(address)
    return ray


@contextmanager
def connected(address: str | None, workers: int | None) -> Iterator[Any]:
    """Ray, connected. A connection that the caller had already is used, and left open."""
    ray = import_ray(address)
    if ray.is_initialized():
        yield ray
        return
    debug = os.environ.get("GRADSCOPE_DEBUG") == "1"
    settings: dict[str, Any] = {
        "address": address or "local",
        "log_to_driver": debug,
        "logging_level": logging.INFO if debug else logging.CRITICAL,
    }
    if not address:
        settings |= {"include_dashboard": False, "num_cpus": max(_cores(ray), workers or 1)}
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray would keep its own
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        # Whatever it is told, Ray prints its retries and its autoscaler's tips to stdout.
        stack.enter_context(_changed(vars(ray._private.worker), _worker_logs_enabled=debug))
        stack.callback(ray.shutdown, wait_for_processes=True)
        try:
            with (
                confined(),
                warnings.catch_warnings(action=None if debug else "ignore"),
                nullcontext() if debug else without_stderr(),
            ):
                ray.init(**settings)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
            raise Stopped(
                f"cannot join the Ray cluster at {address}: {cause}.\n"
                "Run gradscope on one of its nodes, with its token and its Python and Ray versions."
                if address
                else (
                    f"cannot start Ray: {cause}.\n"
                    + Message("Leave out {--workers=} to run in one process.")
                )
            ) from error
        yield ray


@contextmanager
def confined() -> Iterator[None]:
    """Keep the Ray processes that start in this block to this machine."""
    from ray._private import node, ray_constants

    with (
        ExitStack() as stack,
        _changed(os.environ, **_ENVIRONMENT),
        # Under `uv run`, Ray would also upload the current folder and install its project again.
        _changed(
            vars(ray_constants), ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False
        ),
    ):
        # With the dashboard and usage reports both off, Ray still starts their server, which asks
        # the cloud providers' metadata services where it is. No setting stops that.
        stack.callback(setattr, node.Node, "start_api_server", node.Node.start_api_server)
        node.Node.start_api_server = lambda *args, **kwargs: None
        yield


@contextmanager
def _changed(settings: MutableMapping[str, Setting], **values: Setting) -> Iterator[None]:
    """A Ray that lacks one of its settings fails here, before it can start unconfined."""
    known = values if settings is not os.environ else values.keys() & settings.keys()
    before = {name: settings[name] for name in known}
    settings.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del settings[name]
        settings.update(before)


def _cores(ray: Any) -> int:
    """Those that this process may use, within a container's quota."""
    return int(min(machine.cores(), ray._private.utils.get_num_cpus()))


def _knock(address: str) -> None:
    try:
        place = urlsplit(f"//{address}")
        if place.path or not (place.hostname and place.port):
            raise ValueError(address)
        socket.create_connection((place.hostname, place.port), timeout=10).close()
    except ValueError:
        raise GradscopeError.of(
            "{--ray=} cannot be {!r}.\n"
            "Give the head node's HOST:PORT, as `ray start --head` prints it, or 'auto'.",
            address,
        ) from None
    except OSError as error:
        raise Stopped(
            f"no Ray cluster answers at {address} ({error.strerror or error}).\n"
            + Message(
                "Start one with `ray start --head`, or use {--workers N} for this machine alone."
            )
        ) from error
