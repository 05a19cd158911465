"""One generation as a worker sees it: its peers, and waits that end when it does."""

import itertools
import threading
import time
from collections import defaultdict
from concurrent.futures import Future
from typing import Any, TypeVar

import msgspec

from pathwaysutils import threads
from pathwaysutils.errors import MismatchedReadsError
from pathwaysutils.wire.channel import Channel, ChannelError
from pathwaysutils.wire.control import Address, Blocked, Seat
from pathwaysutils.wire.requests import Gather
from pathwaysutils.worker.interrupt import Interrupted
from pathwaysutils.worker.link import Link

T = TypeVar("T")

_NO_CALL = 0


class Generation:
    def __init__(self, link: Link, seat: Seat) -> None:
        self.link, self.seat, self.began_at = link, seat, time.monotonic()
        self._waiting: set[int] = set()
        self._rounds: dict[tuple[int, str], itertools.count[int]] = defaultdict(itertools.count)
        self._gathering: dict[str, tuple[Future[Any], Any]] = {}
        self._channels: set[Channel] = set()
        self._lock = threading.Lock()
        self._hub = threads.submit(self._connect_hub)

    @property
    def has_ended(self) -> bool:
        return self.seat.generation <= self.link.orders.ended

    @property
    def waits_for_peers(self) -> bool:
        return bool(self._waiting and self._topics())

    def wait(self, future: Future[T]) -> T:
        if not future.done():
            future.add_done_callback(self.link.wake)
            self._waiting.add(threading.get_ident())
            try:
                self.link.wait_until(lambda: future.done() or self.has_ended or self._is_deadlocked())
            finally:
                self._waiting.discard(threading.get_ident())
        if future.done():
            return future.result()
        if self.has_ended:
            raise Interrupted(self.link.orders.cause)
        raise MismatchedReadsError(
            f"Slice {self.link.assignment.slice} waits for the others at {', '.join(self._topics())}, and they wait "
            "for it elsewhere. Every worker must read `available_inactive_slices`, commit, raise `ScaleUpSignalError` "
            "and return at the same points: do none of them under `if manager.is_leader`."
        )

    def gather(self, topic: str, value: T, kind: Any, in_background: bool = False) -> Future[list[T]]:
        """Every worker's value, by rank. The n-th gather on a topic in a call meets the others' n-th.

        One in the background belongs to no call, and is not what the script waits for.
        """
        call = _NO_CALL if in_background else self.seat.call
        key = f"{call}/{topic}/{next(self._rounds[call, topic])}"
        future: Future[list[T]] = Future()
        self._gathering[key] = future, kind
        request = Gather(self.seat.generation, key, self.seat.rank, self.seat.size, msgspec.msgpack.encode(value))
        self.wait(self._hub).send(request)
        return future

    def connect(self, address: Address) -> Channel:
        """A channel that is cut when the generation ends, which frees any thread that waits on a lost machine."""
        channel = Channel.connect(address, self.link.assignment.launch.token)
        with self._lock:
            self._channels.add(channel)
        if self.has_ended:
            channel.cut()
        return channel

    def cut(self) -> None:
        with self._lock:
            for channel in self._channels:
                channel.cut()
            self._channels.clear()

    def _is_deadlocked(self) -> bool:
        return self.link.orders.deadlocked and self.link.status.blocked is Blocked.PEERS

    def _topics(self) -> set[str]:
        return {f"`{key.split('/')[1]}`" for key in list(self._gathering) if not key.startswith(f"{_NO_CALL}/")}

    def _connect_hub(self) -> Channel:
        hub = self.connect(self.seat.leader)
        threads.start(self._resolve, hub)
        return hub

    def _resolve(self, hub: Channel) -> None:
        for reply in hub:
            future, kind = self._gathering.pop(reply.key)
            future.set_result([msgspec.msgpack.decode(value, type=kind) for value in reply.values])
        while self._gathering:
            self._gathering.popitem()[1][0].set_exception(ChannelError("lost the leader's agent"))
