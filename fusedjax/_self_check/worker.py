"""Runs calls in another process, since after a CUDA fault a process can never use the GPU again."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

Result = TypeVar("Result")


class WorkerError(Exception):
    """A call raised, or ended its process."""


class Worker:
    """One process serves every call until one fails, and a new one serves the next."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Returns `function(*arguments)`. The function must be at the top level of a module."""
        process, connection = self._running = self._running or _start()
        try:
            connection.send((function, arguments))
            result = connection.recv()
        except (EOFError, ConnectionError):
            process.join()
            result = WorkerError(f"a crash of the process, with exit code {process.exitcode}")
        if isinstance(result, WorkerError):
            self.close()
            raise result
        return result

    def close(self) -> None:
        """Ends the process. It is killed, since CUDA's own clean-up may hang after a fault."""
        if self._running is not None:
            process, connection = self._running
            process.kill()
            process.join()
            connection.close()
            self._running = None


def _start() -> tuple[BaseProcess, Connection]:
    # Neither CUDA nor JAX's threads survive a fork.
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    while True:
        function, arguments = connection.recv()
        try:
            result = function(*arguments)
        except Exception as error:  # It goes back as text, since not every error can be pickled.
            result = WorkerError(f"{type(error).__name__}: {error}")
        connection.send(result)
