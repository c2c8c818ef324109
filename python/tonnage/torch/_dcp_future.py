"""Makes the future of `dcp.async_save` report an error that nobody asked for, as a job does.

PyTorch runs a writer in a pool's thread, and the pool's future drops such an error in silence. No
hook gives a writer that future, so this takes it from the thread's stack.
"""

import concurrent.futures.thread
import traceback
import weakref
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException

from .. import _core


class _WatchedFuture(concurrent.futures.Future[Any]):
    """Both `result` and `exception` read `_exception`, even in a thread that is already waiting."""

    _path: str
    _report: Any = None

    @property
    def _exception(self) -> Any:
        if self._report is not None:
            self._report.detach()
        return vars(self)["_exception"]

    @_exception.setter
    def _exception(self, error: Any) -> None:
        vars(self)["_exception"] = error
        if isinstance(error, CheckpointException):
            causes = (f"rank {rank}: {each[0]!r}" for rank, each in error.failures.items())
            self._report = weakref.finalize(self, _core._lose_save, self._path, next(causes, ""))


def watch_future(path: str) -> None:
    """Does nothing in a save that blocks, unless that is a pool's task itself."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is concurrent.futures.thread._WorkItem.run.__code__:
            future = frame.f_locals["self"].future
            future._path, future.__class__ = path, _WatchedFuture
