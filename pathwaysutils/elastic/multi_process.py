"""The backend under `pathwaysutils run`: one worker a slice, and a new JAX runtime for each generation."""

import contextlib
import functools
import gc
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import jax

from pathwaysutils import threads
from pathwaysutils._private import compilation, executables, runtime
from pathwaysutils.elastic import elastic
from pathwaysutils.elastic.agent_keeper import AgentKeeper
from pathwaysutils.elastic.backend import FailureRates, Resize, Skipped, Verdict
from pathwaysutils.elastic.foresight import Foresight
from pathwaysutils.elastic.programs import Programs
from pathwaysutils.elastic.reserves import Reserves
from pathwaysutils.elastic.understudies import Start
from pathwaysutils.elastic.view import View
from pathwaysutils.errors import MismatchedReadsError, ScaleUpSignalError
from pathwaysutils.record.events import Event, Joined
from pathwaysutils.state import host_values
from pathwaysutils.wire.channel import ChannelError
from pathwaysutils.wire.control import Address, Blocked, Demand, Phase, Returned, Seat
from pathwaysutils.wire.requests import Shelf
from pathwaysutils.worker.generation import Generation
from pathwaysutils.worker.interrupt import Interrupted
from pathwaysutils.worker.link import Link

T = TypeVar("T")

_NETWORK_ERROR = re.compile(r"gloo|nccl|DATA_LOSS", re.IGNORECASE)
# Freeing the last runtime waits this long, so that it does not slow the first steps of the next.
_RETIRE_AFTER_SECONDS = 1.5
# A device that has failed may never give up its copies.
_HAND_OVER_SECONDS = 10


@functools.cache
def backend_for(link: Link) -> "MultiProcess":
    """Every `Manager` of a worker shares one."""
    return MultiProcess(link)


class MultiProcess:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.all_slices = frozenset(range(link.assignment.launch.slice_count))
        self.checkpoint_root: str | None = link.assignment.launch.checkpoint_root
        self.foresight: Foresight = Foresight(link)
        self.programs: Programs = self.foresight.programs
        self.generation: Generation | None = None
        self.agents: list[Address] = []
        self.reserves = Reserves(link.assignment)
        self.saved_stores: set[str] = set()
        self._runtime: runtime.Runtime | None = None
        self._view: View | None = None
        self._calls = 0
        self._calling: int | None = None
        link.on_generation_end = self._on_generation_end
        link.why_blocked = self._why_blocked
        link.before_exit = self._before_exit
        # Otherwise each full collection walks all that the imports made, and holds the GIL for a tenth of a second.
        gc.freeze()
        compilation.use_persistent_cache(Path(link.assignment.directory, "compilation-cache"))

    @property
    def view(self) -> View:
        if self._view is None:
            self._view = View(0, frozenset(self.link.members), elastic.get_slice_to_devices(jax.devices()))
        return self._view

    @property
    def is_leader(self) -> bool:
        if self.generation is None:  # Before the first call, no slice has been lost yet.
            return self.link.assignment.slice == 0 and self.link.orders.speak
        return self.generation.seat.rank == 0

    def activate(self, slices: frozenset[int]) -> None:
        if slices != self.view.active:
            raise ValueError("Under `pathwaysutils run`, the supervisor decides which slices are active.")

    def available(self, agree: bool) -> frozenset[int]:
        heard, generation = self.link.orders.available, self.generation
        if not (agree and generation and self._calling == threading.get_ident() and self._is_running()):
            return heard
        self.moved()
        return frozenset.intersection(
            *generation.wait(generation.gather("available_inactive_slices", heard, frozenset[int]))
        )

    def set_available(self, slices: frozenset[int]) -> None:
        if slices:
            raise ValueError("Under `pathwaysutils run`, the supervisor decides which slices are available.")

    @contextlib.contextmanager
    def call(self, demand: Demand, poll_interval: float) -> Iterator["_Call | None"]:
        if self._calling == threading.get_ident():
            yield None
            return
        if self._calling is not None:
            raise RuntimeError("Under `pathwaysutils run`, two threads cannot be in decorated functions at once.")
        self._calls, self._calling = self._calls + 1, threading.get_ident()
        try:
            yield _Call(self, self._calls, demand)
        except BaseException:
            self.link.report(phase=Phase.PAST, intact=False)
            raise
        finally:
            self._calling = None

    @contextlib.contextmanager
    def busy(self, reason: str) -> Iterator[None]:
        outer = self.link.status.busy
        self.link.report(busy=reason)
        try:
            yield
        finally:
            self.link.report(busy=outer)

    def start_monitoring(self, poll_interval: float) -> None:
        """The supervisor is the monitor."""

    def close(self) -> None:
        pass

    def moved(self) -> None:
        self.link.report(now=False, moves=self.link.status.moves + 1, blocked=Blocked.NO)

    def join(self, seat: Seat) -> None:
        link = self.link
        if self.generation and self.generation.seat.generation == seat.generation:
            self.generation.seat = seat
        else:
            self.restart_if_on_gpus()
            self._on_generation_end(link.orders.ended)
            link.report(
                committed=None, phase=Phase.JOINING, generation=seat.generation, step=None, moves=0, intact=False
            )
            self.generation = generation = Generation(link, seat)
            understudies = self.foresight.understudies.take(seat.generation)
            built = understudies.get(seat.place)
            me = link.assignment.slice, link.assignment.address, built.stamp if built else None
            members = generation.wait(generation.gather("join", me, tuple[int, Address, int | None]))
            use_built = {stamp for _, _, stamp in members} == {built.stamp} if built else False
            start = built if built and use_built else Start(link.assignment, seat.place)
            if not start.is_connected:
                generation.wait(threads.submit(start.connect, seat.leader))
            link.members, self.agents = tuple(each[0] for each in members), [each[1] for each in members]
            self._replace_runtime(start, understudies)
            self._view = View(seat.generation, frozenset(link.members), elastic.get_slice_to_devices(jax.devices()))
            if seat.rank == 0:
                link.record(Joined(generation=seat.generation))
        self.programs.enter(self.generation, self.agents)
        link.report(phase=Phase.RUNNING, step=None, prepared=True, intact=False)
        link.interrupt_if_due()

    def restart_if_on_gpus(self) -> None:
        """A GPU runtime's memory, NCCL communicators and stuck collectives are only sure to go with its process."""
        generation = self.generation
        if generation and self._view and self._view.devices[0].platform != "cpu":
            self.link.wait_for(self.reserves.fall_back(), _HAND_OVER_SECONDS)
            self.link.report(phase=Phase.WAITING, needs_restart="a GPU worker serves one generation")
            self.link.wait_until(lambda: False)

    def _replace_runtime(self, start: Start, understudies: object) -> None:
        # Freeing the old executables takes a while too, so they are kept until the old runtime goes.
        old, remains, self._view = self._runtime, [self._view, understudies], None
        self.programs.leave(start.executables)
        self.foresight.forget_hints()
        executables.enter(start.stamp)
        self._runtime = start.runtime
        self._runtime.install()
        if old:
            threads.start(_retire, old, remains)
        self._runtime.start()

    def _is_running(self) -> bool:
        return self.link.status.phase is Phase.RUNNING

    def _on_generation_end(self, ended: int) -> None:
        generation, current = self.generation, self._runtime
        if generation and generation.seat.generation <= ended:
            self.reserves.hand_over()
            generation.cut()
            # In the moment before it, the runtime was still the last generation's, which may be cut again.
            if current:
                current.cut_collectives()

    def _why_blocked(self) -> Blocked:
        if self._runtime and self._runtime.is_computing():
            return Blocked.DEVICE
        return Blocked.PEERS if self.generation and self.generation.waits_for_peers else Blocked.NO

    def _before_exit(self) -> None:
        status = self.link.status
        if self.generation and status.intact and not status.exit_code:
            # The others may still need this worker's part of their last computations.
            with contextlib.suppress(Interrupted, OSError, SystemExit):
                self.generation.wait(self.generation.gather("exit", None, None))
        if self._runtime:
            self._runtime.prepare_exit()


class _Call:
    """Also the team of its current attempt."""

    def __init__(self, backend: MultiProcess, number: int, demand: Demand) -> None:
        self.number = number
        self._backend, self._link, self._demand = backend, backend.link, demand
        self._losses = self._unexplained = 0
        self._attempt: Generation | None = None
        self._threads_before: set[threading.Thread] = set()
        self._has_resumed = False
        self._seated_at = 0.0

    @property
    def failures(self) -> int:
        return self._losses + self._unexplained

    @property
    def is_leader(self) -> bool:
        return self._generation.seat.rank == 0

    @property
    def failure_rates(self) -> FailureRates:
        seat = self._generation.seat
        seconds = seat.run_seconds + time.monotonic() - self._seated_at
        return FailureRates(seat.run_failures / seconds, seat.run_deep_failures / seconds)

    def begin(self, timeout: float | None) -> "_Call | Skipped":
        link = self._link
        link.report(now=False, call=self.number, demand=self._demand)
        if not link.status.intact:
            self._backend.restart_if_on_gpus()
        link.report(phase=Phase.WAITING, busy=None)
        deadline = None if timeout is None else time.monotonic() + timeout
        while not (seat := self._new_seat()):
            orders = link.orders
            if orders.skip and orders.skip[0] == self.number:
                link.report(phase=Phase.STARTING)
                return Skipped(host_values.loads(orders.skip[1]))
            if orders.prepare and not link.status.prepared:
                self._backend.foresight.prepare_to_join(orders.prepare, [peer.address for peer in orders.watch])
                link.report(prepared=True)
            left = None if deadline is None else deadline - time.monotonic()
            if not link.wait_until(lambda orders=orders: link.orders is not orders, left):  # type: ignore[misc]
                raise TimeoutError(f"Fewer than {self._demand.minimum} slices were up after {timeout} s.")
        self._losses, self._has_resumed, self._seated_at = link.orders.failures, False, time.monotonic()
        self._threads_before = set(threading.enumerate())
        try:
            self._backend.join(seat)
        finally:
            self._attempt = self._backend.generation
        return self

    def judge(self, error: BaseException) -> Verdict:
        link, attempt = self._link, self._attempt
        if attempt is None:  # Between attempts, where a callback may have touched the last one's arrays.
            return Verdict.RESIZE if elastic.runtime_errors(error) else Verdict.BUG
        if isinstance(error, MismatchedReadsError):
            return Verdict.BUG
        verdict = Verdict.RESIZE
        if not isinstance(error, ScaleUpSignalError | Resize):
            if not attempt.has_ended:
                link.report(phase=Phase.DOUBTING)
                link.wait_until(lambda: attempt.has_ended or link.orders.all_healthy)
            if not attempt.has_ended:
                if not _looks_like_the_network(error):
                    return Verdict.BUG
                verdict, self._unexplained = Verdict.UNEXPLAINED, self._unexplained + 1
            elif link.orders.failures > self._losses:
                verdict, self._losses = Verdict.LOSS, link.orders.failures
            link.abandoned |= {each for each in threading.enumerate() if not each.daemon} - self._threads_before
        self._attempt = None
        link.report(phase=Phase.RECOVERING)
        link.wait_for(self._backend.reserves.hand_over(), _HAND_OVER_SECONDS)
        return verdict

    def finish(self, result: Any) -> None:
        if self._generation.seat.rank < 2:  # So that losing one machine does not lose it.
            try:
                recorded = host_values.dumps(result)
            except host_values.NotAHostValueError:
                recorded = None
            self._link.channel.tell(Returned(self.number, recorded))
        self._link.report(phase=Phase.PAST, intact=True)

    def wait(self, future: Future[T]) -> T:
        return self._generation.wait(future)

    def gather(self, topic: str, value: T, kind: Any) -> Future[list[T]]:
        return self._generation.gather(topic, value, kind)

    def should_leave(self) -> bool:
        return self._link.orders.leave

    def moved(self) -> None:
        self._backend.moved()

    def finished(self, step: int) -> None:
        if self._attempt is None or self._attempt.has_ended:
            return
        highest = self._attempt.seat.highest_step
        is_news = self._link.status.step is None or (not self._has_resumed and step > (highest or 0))
        self._has_resumed = step > (highest or 0)
        self._link.report(now=is_news, step=step)

    def record(self, event: Event) -> None:
        if self.is_leader:
            self._link.record(event)

    def keeper(self, shelf: Shelf) -> AgentKeeper:
        backend = self._backend
        return AgentKeeper(shelf, self._generation, backend.agents, backend.reserves, backend.saved_stores)

    @property
    def _generation(self) -> Generation:
        if self._attempt is None:
            raise Interrupted
        return self._attempt

    def _new_seat(self) -> Seat | None:
        orders, last = self._link.orders, self._backend.generation
        seat = orders.seat
        if seat is None or seat.call != self.number or seat.generation <= orders.ended:
            return None
        return seat if last is None or (seat.generation, seat.call) != (last.seat.generation, last.seat.call) else None


def _retire(old: runtime.Runtime, remains: list[Any]) -> None:
    time.sleep(_RETIRE_AFTER_SECONDS)
    remains.clear()
    old.retire()


def _looks_like_the_network(error: BaseException) -> bool:
    if isinstance(error, ChannelError):
        return True
    return any(_NETWORK_ERROR.search(str(each)) for each in elastic.runtime_errors(error))
