"""Runs jobs in new processes that start together, and then take turns.

Imports and the start of CUDA take longer than most measurements, so all the jobs do them at once.
The processes are forked, so the caller must not have started CUDA.
"""

import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

FORK = multiprocessing.get_context("fork")


class Job(NamedTuple):
    name: str
    prepare: Callable[[], Callable[[], object] | None]
    """Runs beside the other jobs, and returns any work that must have the machine to itself."""


def _serve(job: Job, parent: Connection, parents_end: Connection) -> None:
    parents_end.close()  # If the parent dies, the wait for a turn then ends.
    if work := job.prepare():
        gc.collect()
        gc.freeze()  # No later collection spends time on what the imports have left.
        parent.send("ready")
        parent.recv()
        work()


class _Worker:
    def __init__(self, job: Job) -> None:
        self.name = job.name
        self._child, theirs = FORK.Pipe()
        self._process = FORK.Process(target=_serve, args=(job, theirs, self._child), daemon=True)
        self._process.start()
        theirs.close()

    def is_ready(self, timeout: float) -> bool:
        """False if the job has no more to do, or has failed."""
        try:
            return self._child.poll(timeout) and bool(self._child.recv())
        except EOFError:
            return False

    def take_turn(self) -> None:
        self._child.send("go")

    def succeeds(self, timeout: float) -> bool:
        self._process.join(timeout)
        self._process.kill()
        self._process.join()
        return self._process.exitcode == os.EX_OK


def take_turns(jobs: Sequence[Job], timeout: float) -> list[str]:
    """Returns the names of the jobs that failed, or took longer than `timeout` seconds."""
    failed, start = [], time.perf_counter()

    def log(text: str) -> None:
        print(f"At {time.perf_counter() - start:.1f} s: {text}", file=sys.stderr, flush=True)

    def finish(worker: _Worker, seconds: float) -> None:
        if worker.succeeds(seconds):
            log(f"{worker.name} is done")
        else:
            log(f"{worker.name} failed")
            failed.append(worker.name)

    gc.freeze()  # A child's collection would copy all the pages that it has inherited.
    ready = []
    for worker in [_Worker(job) for job in jobs]:
        if worker.is_ready(timeout):
            ready.append(worker)
        else:
            finish(worker, 10)
    log("the turns begin")
    for worker in ready:
        worker.take_turn()
        finish(worker, timeout)
    return failed
