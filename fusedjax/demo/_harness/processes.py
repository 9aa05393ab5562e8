"""Joins the processes of one run, and keeps all but the first quiet."""

import contextlib
import os
import sys
from collections.abc import Iterator

import jax

from fusedjax.demo._harness.errors import DemoError

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


@contextlib.contextmanager
def joined(coordinator: str | None, count: int | None, index: int | None) -> Iterator[None]:
    """Waits for the others, if there are any. Every process then runs the same program."""
    given = {"--coordinator": coordinator, "--processes": count, "--process-id": index}
    if all(value is None for value in given.values()):
        yield
        return
    if coordinator is None or count is None or index is None:
        missing = " and ".join(name for name, value in given.items() if value is None)
        raise DemoError(f"Several processes need all of {', '.join(given)}. Add {missing}.")
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise DemoError(
            f"--coordinator must be HOST:PORT, where process 0 will listen. Received "
            f"{coordinator!r}. On one machine, pass 127.0.0.1 and a free port."
        )
    if not 0 <= index < count:
        raise DemoError(f"--process-id must be from 0 to {count - 1}. Received {index}.")

    if index == 0:
        print(f"Waiting at {coordinator} for {count} processes...", flush=True)
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        cluster_detection_method="deactivate",
        # By default JAX would listen on every network, even for a run on one machine.
        coordinator_bind_address=coordinator if host in _LOOPBACK else None,
    )
    with _quiet(but_for_python=index == 0):
        yield


@contextlib.contextmanager
def _quiet(but_for_python: bool) -> Iterator[None]:
    """Gloo announces each group of devices on descriptor 1, which `sys.stdout` cannot catch."""
    with (
        open(os.devnull, "w", encoding="utf-8") as nowhere,
        open(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding) as terminal,
        contextlib.redirect_stdout(terminal if but_for_python else nowhere),
        contextlib.redirect_stderr(sys.stderr if but_for_python else nowhere),
    ):
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(terminal.fileno(), 1)
