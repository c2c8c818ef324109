"""Sends shared storages through multiprocessing, as file descriptors.

A message holds a ticket, and the receiver fetches the descriptor from a thread in the sender.
multiprocessing has such a thread too, but its socket is a file, which a kill leaves behind. This
one's has an abstract address, and is guarded by the same key.
"""

import contextlib
import itertools
import multiprocessing
import os
import secrets
import threading
from collections.abc import Iterable
from multiprocessing import connection, reduction, util
from typing import Any

from . import _core, _pickling
from ._core import Array, Storage

_LINGER_SECONDS = 10


class _Sender:
    """Holds each storage until its receiver has fetched the descriptor."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: dict[int, tuple[int, Storage]] = {}
        self._tickets = itertools.count()
        self._listener: connection.Listener | None = None

    def offer(self, descriptor: int, storage: Storage) -> tuple[Any, int]:
        with self._changed:
            if self._listener is None:
                self._listener = self._start()
            ticket = next(self._tickets)
            self._waiting[ticket] = descriptor, storage
            return self._listener.address, ticket

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        self._waiting.clear()

    def _start(self) -> connection.Listener:
        key = multiprocessing.current_process().authkey
        address = f"\0tonnage-{secrets.token_hex(16)}"
        listener = connection.Listener(address, "AF_UNIX", backlog=128, authkey=key)
        threading.Thread(target=self._serve, args=[listener], name="tonnage", daemon=True).start()
        return listener

    def _serve(self, listener: connection.Listener) -> None:
        while True:
            # A receiver that fails, or is killed, must not stop the others.
            with contextlib.suppress(OSError, EOFError, KeyError, multiprocessing.ProcessError):
                self._answer(listener)

    def _answer(self, listener: connection.Listener) -> None:
        with listener.accept() as link:
            ticket = link.recv()
            try:
                reduction.send_handle(link, self._waiting[ticket][0], None)
            finally:
                with self._changed:
                    self._waiting.pop(ticket, None)
                    self._changed.notify_all()

    def linger(self) -> None:
        """Lets a child send a result and return at once. It ends early if nobody fetches."""
        with self._changed:
            while self._waiting and self._changed.wait(_LINGER_SECONDS):
                pass


_sender = _Sender()


def _start_afresh() -> None:
    global _sender
    _sender.close()
    _sender = _Sender()


def _linger() -> None:
    if multiprocessing.parent_process() is not None:
        _sender.linger()


def _linger_at_exit(_: object = None) -> None:
    util.Finalize(None, _linger, exitpriority=-10)  # After the queues have been flushed, at -5.


def _receive(address: str, ticket: int, *parts: Any) -> Storage:
    key = multiprocessing.current_process().authkey
    try:
        with connection.Client(address, "AF_UNIX", authkey=key) as link:
            link.send(ticket)
            descriptor = reduction.recv_handle(link)
    except (ConnectionError, EOFError, RuntimeError) as error:
        raise RuntimeError(
            "can't receive a shared storage: its sender has exited, it was received already, or "
            "one of the two processes is at its limit of open files (ulimit -n)"
        ) from error
    try:
        return _core._open_shared(descriptor, *parts)
    finally:
        os.close(descriptor)


def _reduce(x: Storage | Array) -> tuple[Any, ...]:
    if isinstance(x, Array) or not x.is_shared():
        return _pickling.reduce(x, protocol=4)
    descriptor, *place = _core._shared_range(x)
    return _receive, (*_sender.offer(descriptor, x), *place, len(x), x.dtype)


def register(classes: Iterable[type]) -> None:
    for each in classes:
        reduction.ForkingPickler.register(each, _reduce)
    os.register_at_fork(after_in_child=_start_afresh)
    _linger_at_exit()
    util.register_after_fork(_Sender, _linger_at_exit)  # A new child forgets its finalizers.
