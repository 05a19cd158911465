"""Turns snapshots into checkpoints, one at a time, through a writer process that needs no worker."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from msgspec.structs import replace

from pathwaysutils import processes
from pathwaysutils.record.events import Event, SaveFailed, SaveSkipped
from pathwaysutils.state.backlog import Backlog
from pathwaysutils.wire.channel import Channel
from pathwaysutils.wire.control import Address, Assignment, Happened
from pathwaysutils.wire.holders import Pins, complete_snapshots
from pathwaysutils.wire.requests import Pin, Save

# A save that waits keeps its snapshot in every agent, on top of the one that is being written.
_MOST_WAITING_BYTES = 128 << 20


class Saver:
    def __init__(self, assignment: Assignment, log: object, report: Callable[[Event], None]) -> None:
        self._assignment, self._log, self._report = assignment, log, report
        self._backlog = Backlog(report)
        self._starting = threading.Lock()
        self._writer: tuple[processes.Child, Channel] | None = None

    def save(self, request: Save) -> Future[str | None]:
        """Returns once the snapshot is pinned. The future gives the reason why the save failed, if it did."""
        directory, version = request.shelf.directory, request.version
        pins = Pins(request.holders, self._assignment.launch.token, Pin(directory, version))
        request = replace(request, holders=tuple(pins.channels))
        is_large = any(each.size > _MOST_WAITING_BYTES for holdings in pins.inventories.values() for each in holdings)
        outcome: Future[str | None] = Future()
        if is_large and not request.wait and self._backlog.is_behind(directory):
            self._report(SaveSkipped(step=version.step))
            outcome.set_result(None)
        else:
            outcome = self._backlog.add(directory, version.step, lambda: self._write(request), not request.wait)
        outcome.add_done_callback(lambda _: pins.close())
        return outcome

    def rescue(self, holders: tuple[Address, ...]) -> None:
        """Saves every store's newest snapshot, and returns when they are on disk or have failed."""
        with Pins(holders, self._assignment.launch.token, Pin()) as pins:
            newest = {found.shelf: found.version for found in reversed(complete_snapshots(pins.inventories))}
            for shelf, version in newest.items():
                self.save(Save(shelf, version, holders, wait=True)).result()

    def start_writer(self) -> tuple[processes.Child, Channel]:
        with self._starting:
            if self._writer is None or self._writer[0].exited.done():
                process, connection = processes.start_module(
                    "pathwaysutils.state.writer",
                    environment={"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""},
                    output=self._log,
                )
                self._writer = process, Channel(connection)
                self._writer[1].tell(self._assignment)
            return self._writer

    def _write(self, request: Save) -> str | None:
        for _ in range(2):  # A writer that was killed gets one successor.
            process, channel = self.start_writer()
            try:
                channel.send(request)
                reply = channel.receive()
                break
            except OSError:
                reason = f"the checkpoint writer ended with {process.gone.result()}"
                reply = Happened(SaveFailed(step=request.version.step, reason=reason))
        if not isinstance(reply, Happened):
            return None
        self._report(reply.event)
        return reply.event.reason if isinstance(reply.event, SaveFailed) else None
