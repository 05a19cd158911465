"""Runtimes made before the generation that will need them, with their executables loaded.

On CPU, loading takes longer than all the rest of forming a generation. A GPU worker serves only one, and makes none.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pathwaysutils._private.runtime import Runtime
from pathwaysutils.wire.channel import Channel
from pathwaysutils.wire.control import Address, Assignment, Place
from pathwaysutils.wire.requests import OpenRelay, RelayAddress, Tunnel

Load = Callable[[Sequence[jax.Device], int], Any]


class Start:
    """What a worker joins a generation with."""

    def __init__(self, assignment: Assignment, place: Place, stamp: int | None = None) -> None:
        """Only starts with the same stamp can work together. By default it is the generation's number."""
        self.place, self.stamp = place, stamp or place.generation
        self._relay = Channel.connect(assignment.address, assignment.launch.token)
        relayed = self._relay.ask(OpenRelay(), RelayAddress).address
        verdict_seconds = 2 * assignment.launch.heartbeat_timeout
        self.runtime = Runtime(relayed, place.rank, place.size, assignment.address[0], verdict_seconds)
        self.devices: Sequence[jax.Device] = ()
        self.executables: dict[str, Any] = {}
        self.is_connected = False

    def build(self) -> None:
        self.devices = self.runtime.build_ahead(_cpu_count())

    def load(self, digest: str, load: Load) -> None:
        if digest not in self.executables:
            self.executables[digest] = load(self.devices, self.stamp)

    def connect(self, leader: Address) -> None:
        with self._relay:
            self._relay.send(Tunnel(self.place.generation, self.place.size, leader, self.stamp))
        self.runtime.connect()
        self.is_connected = True


class Understudies:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._starts: dict[Place, Start] = {}
        self._past = 0
        self._loading = threading.Lock()

    def load(self, place: Place, digest: str, load: Load) -> None:
        with self._loading:
            if place.generation <= self._past or not is_on_cpu():
                return
            if not (start := self._starts.get(place)):
                start = Start(self._assignment, place)
                start.build()
                self.add(start)
            start.load(digest, load)

    def add(self, start: Start) -> None:
        self._starts[start.place] = start

    def take(self, generation: int) -> dict[Place, Start]:
        """Hands over all that were made for this generation or an earlier one. It does not wait for a load."""
        self._past = generation
        return {place: self._starts.pop(place) for place in list(self._starts) if place.generation <= generation}


def places_after_a_loss(place: Place) -> list[Place]:
    """A survivor has the same rank or the one below."""
    size = place.size - 1
    return [Place(place.generation + 1, rank, size) for rank in (place.rank - 1, place.rank) if 0 <= rank < size]


def is_on_cpu() -> bool:
    return _cpu_count() > 0


@functools.cache
def _cpu_count() -> int:
    return sum(device.platform == "cpu" for device in jax.local_devices())
