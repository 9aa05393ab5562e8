"""Compiles a program's kernels on the spare cores, while JAX lowers it.

jax-triton compiles a kernel when lowering reaches it, one after another, and keeps the result. A
step has dozens. So when lowering reaches the first, other threads lower the rest, each by itself.
"""

import dataclasses
import functools
import itertools
import os
import threading
from collections.abc import Callable, Hashable
from concurrent import futures
from typing import Any

# Some launches are traced and never lowered, as under `jax.eval_shape`.
_MOST_WAITING = 128
_MOST_THREADS = 8

_lock = threading.Lock()
_waiting: dict[Hashable, Callable[[], Any]] = {}
_started: dict[Hashable, futures.Future[Any]] = {}


@dataclasses.dataclass(frozen=True)
class Grid:
    """A grid as a function, which jax-triton calls just before it looks for the compiled kernel."""

    programs: int
    launch: Hashable = dataclasses.field(repr=False)

    def __call__(self, _: Any) -> int:
        own = _start_those_after(self.launch)
        # A failure is left where it is, since lowering then meets it and raises it.
        if own is not None and not own.cancel():
            futures.wait([own])
        return self.programs


def expect(launch: Hashable, lower: Callable[[], Any]) -> None:
    """Notes a launch that has been traced, and a way to lower it alone."""
    with _lock:
        _waiting.setdefault(launch, lower)
        if len(_waiting) > _MOST_WAITING:
            del _waiting[next(iter(_waiting))]


def _start_those_after(launch: Hashable) -> futures.Future[Any] | None:
    """Returns the launch's own job, if it has one. What was traced before is another program's."""
    with _lock:
        for done in [each for each, job in _started.items() if job.done()]:
            del _started[done]
        # The threads start from the last, and so meet the lowering halfway.
        for each in reversed([*itertools.dropwhile(lambda each: each != launch, _waiting)]):
            lower = _waiting.pop(each)
            if each != launch and each not in _started and (threads := _threads()):
                _started[each] = threads.submit(lower)
        return _started.get(launch)


@functools.cache
def _threads() -> futures.Executor | None:
    count = min(_MOST_THREADS, len(os.sched_getaffinity(0)) - 1)
    return futures.ThreadPoolExecutor(count, "fusedjax-compile") if count else None
