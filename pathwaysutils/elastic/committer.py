"""What `StateStore.commit` does in one attempt."""

import logging
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import jax

from pathwaysutils import threads
from pathwaysutils._private import shards
from pathwaysutils.elastic import pacing
from pathwaysutils.elastic.backend import Backend, Cost, Keeper, Offer, Resize, Team
from pathwaysutils.elastic.pacing import Vote
from pathwaysutils.elastic.template import Template
from pathwaysutils.errors import CheckpointError, StateMismatchError
from pathwaysutils.record.events import SaveAwaited
from pathwaysutils.state import arrays
from pathwaysutils.state.tree import Tree
from pathwaysutils.wire.requests import Shelf

logger = logging.getLogger(__name__)

_LARGEST_MARKER_BYTES = 1 << 18
_WRITER_LEAD_SECONDS = 10


@dataclass
class Schedule:
    """When one store snapshots and saves. It lasts across attempts."""

    shelf: Shelf
    every_steps: int | None
    every_seconds: float | None
    required: frozenset[int]
    snapshot_every: int | None
    saved_at: float = field(default_factory=time.monotonic)
    costs: pacing.Costs = field(default_factory=pacing.Costs)
    cores: pacing.Cores = field(default_factory=pacing.Cores)


class Committer:
    def __init__(
        self,
        backend: Backend,
        team: Team,
        keeper: Keeper,
        schedule: Schedule,
        template: Template,
        step: int,
        restored: Sequence[jax.Array],
    ) -> None:
        self._restored = [weakref.ref(leaf) for leaf in restored]
        self._backend, self._team, self._keeper, self._schedule = backend, team, keeper, schedule
        self._template, self._step = template, step
        self._offer: Offer | None = None  # Until it is in a snapshot.
        self._taking: Future[Cost] | None = None
        self._votes: Future[list[Vote]] | None = None
        self._lane = threads.Lane()
        self._countdown = self._stride = 1
        self._reserve_every = self._since_copy = 0
        self._last_leaves: Sequence[int] = ()
        self._by_size = sorted(range(len(template.tree.leaves)), key=lambda index: template.tree.leaves[index].nbytes)
        self._snapshot_at = self._finished_at = time.monotonic()
        self._has_committed = self._expects_saves = False

    def commit(self, step: int, state: Any, extra: bytes) -> None:
        schedule, previous = self._schedule, self._step
        if step < previous:
            raise ValueError(f"Step {step} was committed after step {previous}. Steps must not go back.")
        leaves = jax.tree.leaves(state)
        if not self._has_committed or len(leaves) != len(self._by_size):
            self._check(state)
        if step == previous and self._has_committed:
            raise ValueError(f"Step {step} was committed twice. Add one to the step before each commit.")
        if step == previous and any(was() is not leaf for was, leaf in zip(self._restored, leaves, strict=True)):
            # After the next restore, the loop would train on this step's batch again.
            raise ValueError(
                f"Step {step} was restored, and is now committed with another state. `commit` takes the number of "
                "steps that are done, so in `for step in range(start, end)` commit `step + 1`."
            )
        if missed := sorted(each for each in schedule.required if previous < each < step):
            raise CheckpointError(f"checkpoint_steps requires {missed}, but the loop went from {previous} to {step}.")
        self._step, self._offer, self._has_committed = step, Offer(step, leaves, extra), True
        self._team.moved()
        is_required = step in schedule.required
        is_due = _crosses(schedule.every_steps, previous, step)
        is_asked_for = _crosses(schedule.snapshot_every, previous, step)
        self._countdown, self._since_copy = self._countdown - 1, self._since_copy + 1
        if self._countdown > 0 and not (is_required or is_due or is_asked_for):
            self._reserve_if_due()
            return

        plan = pacing.tally(self._team.wait(self._votes)) if self._votes else Vote(step)
        self._keeper.finished_everywhere(plan.step)
        self._reserve_every = plan.reserve_every if schedule.snapshot_every is None else 0
        wants_snapshot = plan.snapshot and (schedule.snapshot_every is None or self._taking is None)
        if is_due or plan.save or is_required or plan.leave or is_asked_for or wants_snapshot:
            self._snapshot(save=(is_due or plan.save) and not is_required)
        if is_required:
            self._save(required=True)
        if plan.leave:
            raise Resize
        self._reserve_if_due()
        commits, self._countdown, self._stride = self._stride - self._countdown, plan.stride, plan.stride
        self._votes = self._lane.submit(self._vote, self._marker(leaves), step, commits, self._votes is None)

    def settle(self) -> None:
        if self._offer and any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in self._offer.leaves):
            logger.warning("The state of step %d was donated after its commit, so an earlier step is kept.", self._step)
        elif self._offer:
            self._snapshot(save=False)
        if self._taking:
            self._team.wait(self._taking)
            self._team.finished(self._step)

    def finish(self) -> None:
        self.settle()
        if self._schedule.shelf.is_on_disk:
            self._save(required=self._step in self._schedule.required)
            if self._offer:
                raise CheckpointError(
                    f"The state of step {self._step} was donated after its commit, so the last checkpoint is of an "
                    "earlier step. Commit after each step, not before it, and do not donate the last state."
                )
        if missed := sorted(step for step in self._schedule.required if step > self._step):
            raise CheckpointError(
                f"checkpoint_steps requires {missed}, but the function returned at step {self._step}."
            )

    def save_restored(self) -> None:
        """A required step that came from memory may have lost its save with a machine."""
        if self._step in self._schedule.required:
            self._save(required=True)

    def _check(self, state: Any) -> None:
        expected, found = self._template.tree, Tree.of(state)
        expected.check(found.leaves, "the committed state", "Make `init` return the types that the step does.")
        if [leaf.path for leaf in found.leaves] != [leaf.path for leaf in expected.leaves]:
            raise StateMismatchError("The committed state has the leaves of `init`, but in containers of other types.")

    def _snapshot(self, save: bool) -> None:
        if self._taking:
            self._team.wait(self._taking)
        offer, self._offer = self._offer, None
        if offer:
            self._snapshot_at, self._since_copy = time.monotonic(), 0
            self._taking = self._keeper.snapshot(offer, self._template.tree, save)
            self._taking.add_done_callback(self._schedule.costs.add)
        if save:
            self._schedule.saved_at = time.monotonic()

    def _reserve_if_due(self) -> None:
        if self._offer and 0 < self._reserve_every <= self._since_copy:
            self._keeper.reserve(self._offer, self._template.tree)
            self._since_copy = 0

    def _save(self, required: bool) -> None:
        self.settle()
        began = time.monotonic()
        with self._backend.busy("saving a checkpoint"):
            self._keeper.save(required)
        self._schedule.saved_at = time.monotonic()
        self._team.record(SaveAwaited(seconds=time.monotonic() - began))

    def _marker(self, leaves: Sequence[Any]) -> jax.Array | None:
        """A small copy that is ready when the step is. The state itself may be donated before then."""
        before, self._last_leaves = self._last_leaves, list(map(id, leaves))
        on_device = (index for index in self._by_size if isinstance(leaves[index], jax.Array))
        index = next((index for index in on_device if not before or before[index] != id(leaves[index])), None)
        if index is None:
            return None
        shard: Any = shards.local_shards(arrays.plain(leaves[index]))[0]
        if shard.is_ready():
            shard.block_until_ready()  # A step that failed is ready too.
            return None
        if shard.nbytes > _LARGEST_MARKER_BYTES:
            return jax.lax.slice(shard, [0] * shard.ndim, [1] * shard.ndim)
        return jax.device_put(shard, shard.sharding, may_alias=False)

    def _vote(self, marker: jax.Array | None, step: int, commits: int, is_first: bool) -> list[Vote]:
        jax.block_until_ready(marker)
        self._team.finished(step)
        now, schedule = time.monotonic(), self._schedule
        step_seconds, self._finished_at = (now - self._finished_at) / commits, now
        spacing = schedule.costs.spacing(self._team.failure_rates, schedule.cores.share())
        if spacing is None:
            is_time = self._taking is None or self._taking.done()
        else:
            is_time = now + self._stride * step_seconds >= self._snapshot_at + spacing.snapshots
        save_in = schedule.saved_at + (schedule.every_seconds or float("inf")) - now
        if not self._expects_saves and schedule.every_steps:
            save_in_steps = -step % schedule.every_steps * step_seconds
            self._expects_saves = not is_first and save_in_steps < _WRITER_LEAD_SECONDS
            if self._expects_saves:
                self._keeper.expect_saves()
        stride = 1 if is_first else pacing.stride_for(step_seconds, spacing)
        reserve_every = pacing.commits_in(spacing.reserves, step_seconds) if spacing and spacing.reserves else 0
        vote = Vote(step, stride, is_time, save_in <= 0, self._team.should_leave(), reserve_every)
        return self._team.gather(f"vote:{schedule.shelf.name}", vote, Vote).result()


def _crosses(interval: int | None, previous: int, step: int) -> bool:
    return interval is not None and step // interval > previous // interval
