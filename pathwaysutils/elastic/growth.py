"""Getting ready for a larger generation while this one trains.

Its members are known, unlike those after a loss. So they connect, and run their executables once on zeros: on CPU a
first run takes several times as long as the next.
"""

import functools
import time

import msgspec

from pathwaysutils import threads
from pathwaysutils._private import rehearsal
from pathwaysutils.elastic.programs import Programs, best_effort
from pathwaysutils.elastic.understudies import Start, Understudies, is_on_cpu
from pathwaysutils.wire.channel import Channel
from pathwaysutils.wire.control import Cast, Place
from pathwaysutils.wire.requests import Gather, Gathered
from pathwaysutils.worker.link import Link

# After this, the generation forms without.
_REHEARSAL_SECONDS = 20
# A slower step would gain little, and its rehearsal would hold the newcomer up.
_SLOWEST_STEP_SECONDS = 1


class Growth:
    def __init__(self, link: Link, programs: Programs, understudies: Understudies) -> None:
        self._link, self._programs, self._understudies = link, programs, understudies
        # A coordination service takes each rank once, so a cast that comes back is not tried again.
        self._tried: set[Cast] = set()
        threads.start(self._follow_orders)

    def _follow_orders(self) -> None:
        link = self._link
        while True:
            place, cast = link.wait_until(self._new_orders)  # type: ignore[misc]
            if cast not in self._tried:
                self._tried.add(cast)
                with best_effort():
                    self._prepare(place, cast)
            link.report(loaded_for=place)

    def _new_orders(self) -> tuple[Place, Cast] | None:
        place, cast = (orders := self._link.orders).upcoming, orders.cast
        if place and cast and (cast not in self._tried or place != self._link.status.loaded_for):
            return place, cast
        return None

    def _prepare(self, place: Place, cast: Cast) -> None:
        link = self._link
        programs = [program for _, called, program in self._programs.known() if called.slice_count == place.size]
        compiled = [(program, self._programs.compiled(program.digest)) for program in programs]
        if not is_on_cpu():
            return
        start = Start(link.assignment, place, cast.number)
        start.build()
        for program, content in compiled:
            with best_effort():
                if content:
                    start.load(program.digest, functools.partial(program.load, content))
        with Channel.connect(cast.leader, link.assignment.launch.token) as hub:
            rehearsing = threads.submit(self._rehearse, start, cast, hub)
            link.wait_for(rehearsing, _REHEARSAL_SECONDS, unless=lambda: link.orders.cast != cast)
        if rehearsing.done() and not rehearsing.exception():
            self._understudies.add(start)
        else:
            threads.start(start.runtime.retire)

    def _rehearse(self, start: Start, cast: Cast, hub: Channel) -> None:
        place, offered = start.place, []
        with best_effort():
            if self._are_steps_quick():
                offered = [digest for digest, each in start.executables.items() if rehearsal.is_harmless(each)]
        key, mine = f"rehearsal/{cast.number}", msgspec.msgpack.encode(offered)
        everyone = hub.ask(Gather(place.generation, key, place.rank, place.size, mine), Gathered).values
        start.connect(cast.leader)
        for digest in sorted(set.intersection(*(msgspec.msgpack.decode(each, type=set[str]) for each in everyone))):
            rehearsal.run_on_zeros(start.executables[digest])

    def _are_steps_quick(self) -> bool:
        """A newcomer cannot tell, and leaves it to the others."""
        generation, link = self._programs.generation, self._link
        if not (generation and link.is_training):
            return True
        return time.monotonic() - generation.began_at < link.status.moves * _SLOWEST_STEP_SECONDS
