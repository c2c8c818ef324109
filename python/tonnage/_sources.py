"""What `load` and `open` take besides paths: bytes, and binary files that can seek."""

import contextlib
import io
import mmap
import os
import stat
import tempfile
import threading
import weakref
from typing import Any, Protocol

from ._core import _File
from ._remote import shown

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class BinaryFile(Protocol):
    def read(self, size: int, /) -> bytes | None: ...
    def seek(self, offset: int, whence: int = 0, /) -> object: ...
    def tell(self) -> int: ...


AnySource = AnyPath | bytearray | memoryview | mmap.mmap | BinaryFile


class _Turns:
    """What all the readers of one file object share, since it has one position."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.home: int | None = None
        """The caller's position, while reads have moved the file from it."""


_turns: "weakref.WeakValueDictionary[int, _Turns]" = weakref.WeakValueDictionary()
_turns_lock = threading.Lock()


class FileReader:
    """Reads a file object from its position on.

    The core asks for the version after each job's reads, and that puts the position back. Doing so
    after each read would make a compressed file start again each time.
    """

    def __init__(self, file: Any, name: str, whole_at_end: bool) -> None:
        self._file = file
        self._name = name
        self._process = os.getpid()
        with _turns_lock:
            self._turns = _turns.setdefault(id(file), _Turns())
        with self._turns.lock:
            position = self._leave_home()
            end = self._end()
        self.start = 0 if whole_at_end and position >= end else min(position, end)
        self.size = end - self.start

    def _leave_home(self) -> int:
        if self._turns.home is None:
            self._turns.home = self._file.tell()
        return self._turns.home

    def go_home(self) -> None:
        with self._turns.lock:
            home, self._turns.home = self._turns.home, None
            if home is not None:
                self._file.seek(home)

    def _end(self) -> int:
        self._leave_home()
        self._file.seek(0, os.SEEK_END)
        end: int = self._file.tell()
        self.go_home()
        return end

    def _check_process(self) -> None:
        """A forked child may share the file's position, which no lock guards then."""
        if os.getpid() != self._process:
            fault = "it was opened before a fork; open the file again in this process"
            raise RuntimeError(f"{self._name}: {fault}")

    def version(self) -> str:
        """The status of any file beneath: a seek to the end would inflate a compressed one."""
        self._check_process()
        with self._turns.lock:
            self.go_home()
            if not isinstance(self._file, tempfile.SpooledTemporaryFile):  # It would go to disk.
                with contextlib.suppress(AttributeError, NotImplementedError, OSError):
                    status = os.fstat(self._file.fileno())
                    if stat.S_ISREG(status.st_mode):
                        return f"{status.st_size} {status.st_mtime_ns}"
            return str(self._end())

    def read(self, offset: int, size: int) -> bytes:
        """Gives at least one byte of the range, and no more than it has."""
        self._check_process()
        offset += self.start
        with self._turns.lock:
            try:
                self._leave_home()
                self._file.seek(offset)
                data = self._file.read(size)
                if not data:
                    fault = f"byte {offset} is gone, or the file gives nothing without waiting"
                    raise ValueError(f"{self._name}: {fault}")
                if len(data) > size or self._file.tell() != offset + len(data):
                    raise ValueError(f"{self._name}: something else moved the file during a read")
            except BaseException:
                with contextlib.suppress(Exception):  # The first error is the one to report.
                    self.go_home()
                raise
        return bytes(data)


def file_source(file: Any, whole_at_end: bool = True) -> _File:
    """The file from its position on. With `whole_at_end`, a position at the end counts as 0."""
    name = getattr(file, "name", None) or getattr(file, "path", None)
    name = (
        shown(name) if isinstance(name, str | bytes | os.PathLike) else f"<{type(file).__name__}>"
    )
    if isinstance(file, io.TextIOBase):
        raise TypeError(f"{name} is open as text; open it with 'rb'")
    if not hasattr(file, "seek") or (hasattr(file, "seekable") and not file.seekable()):
        raise ValueError(f"{name} can't seek; give its bytes, or save them to a file first")
    if hasattr(file, "readable") and not file.readable():
        raise ValueError(f"{name} isn't open for reading; open it with 'rb'")
    reader = FileReader(file, name, whole_at_end)
    if reader.start != 0:
        name = f"<{name.strip('<>')} from its position, byte {reader.start}>"
    if type(file) is io.BytesIO:  # It shares its bytes with the value until it is written.
        return _File(name, memoryview(file.getvalue())[reader.start :])
    if type(file).__module__ == "tempfile":  # NamedTemporaryFile's class is private.
        file = getattr(file, "file", file)
    is_buffered = type(file) in (io.BufferedReader, io.BufferedRandom)
    if type(file.raw if is_buffered else file) is io.FileIO and reader.start == 0:
        file.flush()
        return _File(name, file.fileno())
    return _File(name, reader)


def source_of(given: AnySource) -> str | _File:
    """A path as text, or else what the core reads."""
    if isinstance(given, str | os.PathLike):
        return os.fsdecode(given)
    if isinstance(given, bytes) and 0 < len(given) < 4096 and b"\0" not in given:
        # Every format has a zero byte, and no path has.
        raise ValueError(
            "these bytes are no checkpoint; if they are a path, give os.fsdecode(path)"
        )
    if isinstance(given, bytes | bytearray | memoryview | mmap.mmap):
        return _File("<bytes>", memoryview(given).cast("B"))
    if hasattr(given, "read"):
        return file_source(given)
    kinds = "a path, bytes or a binary file"
    raise TypeError(f"a checkpoint comes from {kinds}, not from {type(given).__name__}")
