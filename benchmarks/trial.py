"""One run of residency.py: what it was asked for, and whether anything has failed."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator
from pathlib import Path


@dataclasses.dataclass
class Trial:
    inputs: Path
    small: bool
    rows: frozenset[str]
    ours: bool
    rivals: bool
    failed: bool = False

    def wants(self, *rows: str) -> bool:
        return not self.rows.isdisjoint(rows)

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A failure is printed, and the rest of the trial goes on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            print(f"Couldn't run {what}: {error!r}", flush=True)
            self.failed = True

    def runs(self, count: int) -> int:
        """Small models only test the programs."""
        return 1 if self.small else count
