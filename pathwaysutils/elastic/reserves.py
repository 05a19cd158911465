"""Snapshots that wait in the worker, and reach its agent only if the generation ends.

Where slices replicate the state, every part is copied by two workers and none travels. A lost machine then leaves a
whole snapshot in the others, at a fraction of the cost of committing one.
"""

import contextlib
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from msgspec.structs import replace

from pathwaysutils import threads
from pathwaysutils.state.fetch import as_bytes
from pathwaysutils.wire.channel import Channel, RefusedError
from pathwaysutils.wire.control import Assignment
from pathwaysutils.wire.requests import Kept, Put, Shelf, Take


@dataclass(frozen=True)
class Copy:
    """One worker's parts of a snapshot, on their way from its devices to its host memory."""

    header: Put
    parts: dict[int, list[jax.Array]]

    @property
    def step(self) -> int:
        return self.header.version.step

    def has_succeeded(self) -> bool:
        arrays: list[Any] = [array for part in self.parts.values() for array in part]
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return all(array.is_ready() for array in arrays) and jax.block_until_ready(arrays) is not None
        return False

    def ready(self, part: int) -> tuple[Put, list[np.ndarray]]:
        """Waits for the part, and raises if its step failed."""
        pieces = [np.ascontiguousarray(array) for array in self.parts[part]]
        return replace(self.header, part=part, size=sum(piece.nbytes for piece in pieces)), pieces


def give(own_agent: Channel, put: Put, pieces: Sequence[np.ndarray]) -> Kept:
    """The channel must not be cut meanwhile: only the reply says that the agent has stopped reading the pieces."""
    with contextlib.suppress(RefusedError):  # Not every sandbox lets the agent read our memory.
        return own_agent.ask(Take(put, os.getpid(), [(each.ctypes.data, each.nbytes) for each in pieces]), Kept)
    return own_agent.ask(put, Kept, list(map(as_bytes, pieces)))


class Reserves:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        # This generation's, oldest first.
        self._copies: dict[Shelf, list[Copy]] = {}
        # The last generation's second newest. It is needed if its last step finished on some survivors only.
        self._fallbacks: dict[Shelf, list[Copy]] = {}
        self._lane = threads.Lane()
        self._lock = threading.Lock()

    def add(self, copy: Copy) -> None:
        with self._lock:
            self._copies.setdefault(copy.header.shelf, []).append(copy)

    def drop(self, shelf: Shelf, step: int, is_committed: bool) -> None:
        """Every worker has finished the step, so one copy up to it is enough, or none if the agents have it."""
        with self._lock:
            copies = self._copies.pop(shelf, [])
            past = sum(copy.step <= step for copy in copies)
            if kept := copies[past if is_committed else max(past - 1, 0) :]:
                self._copies[shelf] = kept

    def hand_over(self) -> Future[None]:
        """Gives the agent each store's newest. That takes no main thread, so it works for a worker that hangs."""
        with self._lock:
            copies, self._copies = self._copies, {}
            return self._lane.submit(self._give_newest, copies)

    def fall_back(self, shelf: Shelf | None = None) -> Future[None]:
        """Gives it the one before, by default of every store."""
        return self._lane.submit(self._give_fallbacks, shelf)

    def forget_fallback(self, shelf: Shelf) -> None:
        self._fallbacks.pop(shelf, None)

    def _give_newest(self, stores: dict[Shelf, list[Copy]]) -> None:
        for shelf, copies in stores.items():
            if succeeded := list(filter(Copy.has_succeeded, copies)):
                self._give(succeeded[-1:])
                self._fallbacks[shelf] = succeeded[-2:-1]

    def _give_fallbacks(self, only: Shelf | None) -> None:
        for shelf in [only] if only else list(self._fallbacks):
            self._give(self._fallbacks.pop(shelf, []))

    def _give(self, copies: list[Copy]) -> None:
        for copy in copies:
            with (
                contextlib.suppress(OSError),
                Channel.connect(self._assignment.address, self._assignment.launch.token) as agent,
            ):
                for part in copy.parts:
                    give(agent, *copy.ready(part))
