"""Work that runs in the background."""

import atexit
import contextlib
import functools
import math
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from . import _core
from ._warnings import warn

T = TypeVar("T")


class JobProgress(NamedTuple):
    """In bytes of the sources."""

    done: int
    total: int


def wait(job: _core._Job, seconds: float = math.inf) -> bool:
    """Tells whether the job has ended. It waits in steps, between which Ctrl-C can end the wait."""
    deadline = time.monotonic() + seconds
    while not job.wait(min(0.05, deadline - time.monotonic())):
        if time.monotonic() >= deadline:
            return False
    return True


class Job(Generic[T]):
    """A copy, a load or a save that runs in the background, without the GIL.

    It keeps its arrays alive. Until it is done, its sources must not change and its destinations
    must not be used; `save_async` is the exception. Dropping it doesn't cancel it, and an error
    that nobody got from `result` becomes a warning. If it is a save's, the process also exits with
    status 1 in place of 0.
    """

    def __init__(self, job: _core._Job) -> None:
        self._job = job
        self._is_settled = False  # Whether its owner has had its result, or given it up.

    def done(self) -> bool:
        """Whether it has ended, in any way."""
        return self._job.done()

    @property
    def progress(self) -> JobProgress:
        """How far it has come."""
        return JobProgress(*self._job.progress())

    def cancel(self) -> None:
        """Asks it to stop, and doesn't wait.

        Unless it was nearly done, `result` then raises RuntimeError: a copy's destinations hold a
        part of the data, and a save replaces nothing.
        """
        self._is_settled = True
        self._job.cancel()

    def result(self, timeout: float | None = None) -> T:
        """Waits, and then returns what the blocking call would, or raises the job's error.

        After `timeout` seconds it raises TimeoutError, and the job goes on.
        """
        if timeout is not None and math.isnan(timeout):
            raise ValueError("a timeout must be a number of seconds, not NaN")
        if not wait(self._job, math.inf if timeout is None else float(timeout)):
            raise TimeoutError(f"the job is still running after {timeout} s")
        self._is_settled = True
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    @functools.cached_property
    def _outcome(self) -> T | BaseException:
        """The result, or the exception of a callback or a file object."""
        outcome: T | BaseException = self._job.result()
        return outcome

    def __repr__(self) -> str:
        done, total = self.progress
        return f"<tonnage.Job, {'ended' if self.done() else 'running'}, {done} of {total} bytes>"


_is_exiting = False


@atexit.register
def _finish() -> None:
    global _is_exiting
    _is_exiting = True
    _core._finish_jobs()


@functools.cache
def _watch_exit_of_child(_process: int) -> None:
    """The children of multiprocessing run no exit handlers, but they do wait for their threads."""

    def finish_last() -> None:
        own = threading.current_thread()
        while others := [
            x for x in threading.enumerate() if x is not own and not x.daemon and x.is_alive()
        ]:
            others[0].join()
        _finish()
        # Only a spawned child reaches the library's own exit handler, which sets the status.
        if _core._has_lost_a_save() and multiprocessing.get_start_method(True) != "spawn":
            for stream in sys.stdout, sys.stderr:
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            os._exit(1)

    threading.Thread(target=finish_last, name="tonnage exit", daemon=False).start()


def start(call: Callable[..., _core._Job], *arguments: object, **options: object) -> Job[Any]:
    """Makes one of the core's calls that start a job."""
    job = call(*arguments, is_job=True, **options | {"on_warning": warn})
    if _is_exiting:
        wait(job)
    elif multiprocessing.parent_process() is not None:
        try:
            _watch_exit_of_child(os.getpid())
        except RuntimeError:  # No thread can start.
            wait(job)
    return Job(job)


def copy_async(dsts: object, srcs: object, stream: object = None) -> Job[None]:
    """Does `copy` or `copy_many` in the background, once it has checked the copies.

    It follows the work that is queued on `stream` and on the arrays' own streams. Later work
    doesn't wait for it.
    """
    return start(_core._copy_async, dsts, srcs, stream)
