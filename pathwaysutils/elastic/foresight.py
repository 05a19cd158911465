"""Tracing, compiling and loading for the slice count likely to come next, while training goes on."""

import functools
import os
import pickle
import sys
import threading
import time
import types
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, Sharding

from pathwaysutils import threads
from pathwaysutils.elastic.growth import Growth
from pathwaysutils.elastic.programs import Program, Programs, best_effort
from pathwaysutils.elastic.sharding import is_rule
from pathwaysutils.elastic.signature import AnyMesh, Argument, Hint, MeshShape, Signature
from pathwaysutils.elastic.template import template_of
from pathwaysutils.elastic.understudies import Start, Understudies, is_on_cpu, places_after_a_loss
from pathwaysutils.elastic.view import AXES, Trace, tracing
from pathwaysutils.wire.control import Address, Place
from pathwaysutils.worker.generation import Generation
from pathwaysutils.worker.link import Link

if TYPE_CHECKING:
    from pathwaysutils.elastic.jit import ElasticJit

# Background work holds the GIL, so it waits until the generation's first steps are through.
_SETTLE_SECONDS = 0.7
_POLL_SECONDS = 0.5
# A generation that is short of slices usually ends within this, when their replacements join.
_SHORT_GENERATION_SECONDS = 10
_RECIPES = "recipes"


class Foresight:
    def __init__(self, link: Link) -> None:
        self.programs = Programs(link, on_use=self._on_use)
        self.understudies = Understudies(link.assignment)
        self._link, self._library = link, self.programs.library
        self._inits: set[Callable[[], Any]] = set()
        self._hints: dict[Any, Hint] = {}
        self._hinted: set[Any] = set()
        # One for each delay, so that no chore waits behind one that is due later.
        self._lanes: dict[float, threads.Lane] = defaultdict(threads.Lane)
        self._working = threading.Lock()
        Growth(link, self.programs, self.understudies)

    def forget_hints(self) -> None:
        self._hints, self._hinted = {}, set()

    def hint_batch(self, leaves: Sequence[jax.Array], size_on: Callable[[AnyMesh], int]) -> None:
        for leaf in leaves:
            if (leaf.shape, leaf.dtype) not in self._hinted:
                self._hinted.add((leaf.shape, leaf.dtype))
                sharding: Any = leaf.sharding
                self._hint(leaf, sharding, functools.partial(_batch_on, size_on, leaf.shape[1:], sharding.spec))

    def hint_state(self, init: Any, shardings: Any, abstract: Any, targets: Sequence[Sharding]) -> None:
        if isinstance(init, types.FunctionType) and "<" not in init.__qualname__:
            self._inits.add(init)

        def note_rule(_: Generation) -> None:
            for (path, leaf), target in zip(jax.tree.leaves_with_path(abstract), targets, strict=True):
                self._hint(leaf, target, functools.partial(_leaf_on, shardings, path, leaf))

        if is_rule(shardings):
            self._later(note_rule)

    def prepare_to_join(self, slice_counts: Sequence[int], peers: Sequence[Address]) -> None:
        """Traces what the others run and fetches their executables."""
        self._library.peers = peers
        local = Mesh(np.array([jax.local_devices()]), AXES, (AxisType.Auto,) * 2).abstract_mesh
        for recipe in pickle.loads(self._library.get(_RECIPES) or pickle.dumps([])):
            with best_effort():
                match pickle.loads(recipe):
                    case (name, called) if called.slice_count in slice_counts:
                        mesh = local.update((called.slice_count, local.shape["device"]))
                        if program := self.programs.trace_ahead(self.programs.functions[name], called, mesh)[0]:
                            self.programs.is_confirmed(program)
                            self._library.get(program.digest)
                    case types.FunctionType() as init:
                        template_of(init)

    def _hint(self, leaf: Any, sharding: Any, hint: Hint) -> None:
        if isinstance(sharding, NamedSharding):
            self._hints[Argument.on(leaf, MeshShape.of(sharding.mesh), sharding.spec, None).hint_key] = hint

    def _on_use(self, function: "ElasticJit", called: Signature, mesh: Mesh) -> None:
        if called.slice_count < self._link.assignment.launch.slice_count:
            self._later(self._prepare_to_grow, function, called, mesh)
            self._later(self._prepare_for_a_loss, function, called, mesh, seconds=_SHORT_GENERATION_SECONDS)
        else:
            self._later(self._prepare_for_a_loss, function, called, mesh)

    def _prepare_to_grow(self, generation: Generation, function: "ElasticJit", called: Signature, mesh: Mesh) -> None:
        self._publish_recipes()
        assignment, demand = self._link.assignment, self._link.status.demand
        larger = range(called.slice_count + 1, assignment.launch.slice_count + 1)
        if not (demand and (count := next((each for each in larger if demand.largest_fit(each) == each), 0))):
            return
        abstract = mesh.abstract_mesh.update((count, mesh.shape["device"]))
        target = called.resized(abstract, self._hints)
        program = self.programs.trace_ahead(function, target, abstract)[0]
        self._publish_recipes()
        # Compiling needs the devices, and only a CPU's can be made up.
        if program and generation.seat.rank == 0 and is_on_cpu() and self._library.get(program.digest) is None:
            start = Start(assignment, Place(0, 0, count))
            start.build()
            concrete = Mesh(np.array(start.devices).reshape(count, -1), mesh.axis_names, mesh.axis_types)
            self._compile(program, self.programs.lower_ahead(function, target, concrete)[0])

    def _prepare_for_a_loss(
        self, generation: Generation, function: "ElasticJit", called: Signature, mesh: Mesh
    ) -> None:
        demand = self._link.status.demand
        if not (demand and (count := demand.largest_fit(called.slice_count - 1))):
            self._publish_recipes()
            return
        smaller = Mesh(mesh.devices[:count], mesh.axis_names, mesh.axis_types)
        target = called.resized(smaller, self._hints)
        program, lowered = self.programs.trace_ahead(function, target, smaller)
        self._publish_recipes()
        if program and count == called.slice_count - 1:
            threads.start(self._load_for_a_loss, generation, program)
        if program and generation.seat.rank == 0 and self._library.get(program.digest) is None:
            self._compile(program, lowered or self.programs.lower_ahead(function, target, smaller)[0])

    def _compile(self, program: Program, lowered: Any) -> None:
        threads.submit(_gently, self.programs.compile_ahead, program, lowered).result()

    def _load_for_a_loss(self, generation: Generation, program: Program) -> None:
        while not (content := self._library.get(program.digest, from_peers=False)) and not generation.has_ended:
            time.sleep(_POLL_SECONDS)  # The leader is compiling it.
        for place in places_after_a_loss(generation.seat.place):
            if content and not generation.has_ended:
                with best_effort():
                    self.understudies.load(place, program.digest, functools.partial(program.load, content))

    def _publish_recipes(self) -> None:
        recipes = []
        for recipe in [*self._inits, *((name, called) for name, called, _ in self.programs.known())]:
            with best_effort():  # A tree that holds a lambda, say, has no pickle.
                recipes.append(pickle.dumps(recipe))
        self._library.put(_RECIPES, pickle.dumps(recipes))

    def _later(self, chore: Callable[..., None], *arguments: Any, seconds: float = _SETTLE_SECONDS) -> None:
        if generation := self.programs.generation:
            self._lanes[seconds].submit(self._do, time.monotonic() + seconds, generation, chore, arguments)

    def _do(self, due_at: float, generation: Generation, chore: Callable[..., None], arguments: Any) -> None:
        self._link.wait_until(lambda: generation.has_ended, max(0, due_at - time.monotonic()))
        with self._working, best_effort():
            if not generation.has_ended and self._link.is_training:
                chore(generation, *arguments)


def _batch_on(size_on: Callable[[AnyMesh], int], rest: tuple[int, ...], spec: Any, mesh: AnyMesh) -> Any:
    return (size_on(mesh), *rest), spec


def _leaf_on(rule: Callable[..., Any], path: Any, leaf: jax.ShapeDtypeStruct, mesh: AnyMesh) -> Any:
    with tracing(Trace(mesh, is_ahead=True)):
        answer = rule(path, leaf)
    return leaf.shape, getattr(answer, "spec", answer)


def _gently(function: Callable[..., None], *arguments: Any) -> None:
    if sys.platform == "linux":  # Elsewhere a priority is the whole process's.
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), os.getpriority(os.PRIO_PROCESS, 0) + 5)
    function(*arguments)
