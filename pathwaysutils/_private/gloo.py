"""CPU collectives that can be failed from outside, and whose failure does not end the process. Both need Linux."""

import contextlib
import ctypes
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from jaxlib import _jax

from pathwaysutils import threads
from pathwaysutils._private import polls

# Gloo passes over a socket that is in use just then, so each is reported to it a few times.
_CALM_AFTER_SECONDS = 0.01, 0.1, 0.5

# Gloo's poll set and thread are told by their being new, so nothing else of JAX's may make any meanwhile.
making_pollers = threading.Lock()

_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int)
# For each of Gloo's threads, a wait that says whether its generation has ended.
_has_ended: dict[int, Callable[[], bool]] = {}


class Collectives:
    def __init__(self, client: Any, host: str, verdict_seconds: float) -> None:
        """The end of a generation is known within `verdict_seconds` of the loss that caused it."""
        self._was_cut = threading.Event()
        with making_pollers:
            others, tasks = _polls(), _listed("task")
            self.for_jax = _jax.make_gloo_tcp_collectives(client, hostname=host)
            self._polls = _polls() - others
            for task in _listed("task") - tasks:
                _has_ended[task] = functools.partial(self._was_cut.wait, verdict_seconds)
                _catch_aborts()

    def cut(self) -> None:
        """Fails them at once. Gloo's own poll set tells its sockets from the script's."""
        self._was_cut.set()
        for watch in self._watches():
            watch.shut_down()
        if any(watch.is_hung_up() for watch in self._watches()):
            threads.start(self._calm)

    def _calm(self) -> None:
        """Gloo neither reads nor closes a socket whose next message is for a failed collective, and spins on it."""
        for seconds in _CALM_AFTER_SECONDS:
            time.sleep(seconds)
            for watch in self._watches():
                if watch.is_hung_up():
                    watch.report_once()

    def _watches(self) -> list[polls.Watch]:
        return [watch for poll in self._polls for watch in polls.watches(poll)]


@functools.cache
def _catch_aborts() -> object:
    """Returns the handler, which must be kept alive. It stands before `faulthandler`'s, and goes when that does.

    When one buffer of an all-reduce fails, XLA goes on to the next. A healthy peer's message for the first may then
    meet the second, and Gloo's thread aborts. If a loss explains that, the thread is left asleep with its runtime.
    """

    @_Handler
    def on_abort(number: int) -> None:
        if _has_ended.get(threading.get_native_id(), lambda: False)():
            threading.Event().wait()
        install(number, usual)
        signal.raise_signal(number)

    # Python's own handlers run later, on the main thread.
    install = ctypes.CFUNCTYPE(_Handler, ctypes.c_int, _Handler)(("signal", ctypes.CDLL(None)))
    usual = install(signal.SIGABRT, on_abort)
    return on_abort


def _listed(folder: str) -> set[int]:
    return set(map(int, os.listdir(f"/proc/self/{folder}"))) if sys.platform == "linux" else set()


def _polls() -> set[int]:
    found = set()
    for descriptor in _listed("fd"):
        with contextlib.suppress(OSError):
            if "eventpoll" in os.readlink(f"/proc/self/fd/{descriptor}"):
                found.add(descriptor)
    return found
