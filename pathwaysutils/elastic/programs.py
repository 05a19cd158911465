"""Executables that outlive a generation, and that one worker compiles for all.

Why none is ever wrong:
- An executable is stored under a digest of its lowered program. A worker loads it only after lowering to that digest.
- A program that was traced ahead may have seen the present world through a global or `jax.device_count()`. So it is
  used without a new trace only after some worker of this run, really on that slice count, has traced the same program.
"""

import contextlib
import functools
import hashlib
import logging
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh

from pathwaysutils import threads
from pathwaysutils._private import compilation, executables
from pathwaysutils.elastic.library import Library
from pathwaysutils.elastic.signature import AnyMesh, Signature
from pathwaysutils.elastic.view import Trace
from pathwaysutils.record.events import Compiled
from pathwaysutils.wire.control import Address
from pathwaysutils.worker.generation import Generation
from pathwaysutils.worker.interrupt import Interrupted
from pathwaysutils.worker.link import Link

if TYPE_CHECKING:
    from pathwaysutils.elastic.jit import ElasticJit

logger = logging.getLogger(__name__)

# How long, beyond its own time for tracing, a worker waits for the leader to begin compiling the same program.
_LEADER_SECONDS = 2
_POLL_SECONDS = 0.02
_MOST_SIGNATURES = 64


@dataclass(frozen=True)
class Program:
    digest: str
    in_tree: Any
    out_tree: Any
    is_confirmed: bool
    tracing_seconds: float = 0

    def load(self, content: bytes, devices: Sequence[jax.Device], stamp: int | None = None) -> Any:
        return executables.load(content, self.in_tree, self.out_tree, devices, stamp)


class Programs:
    def __init__(self, link: Link, on_use: Callable[["ElasticJit", Signature, Mesh], None]) -> None:
        """`on_use` hears of each call that gets an executable which other generations could use too."""
        self.library = Library(link.assignment)
        self.functions: weakref.WeakValueDictionary[str, ElasticJit] = weakref.WeakValueDictionary()
        self.generation: Generation | None = None
        self._link, self._on_use = link, on_use
        self._known: weakref.WeakKeyDictionary[ElasticJit, dict[Signature, Program]] = weakref.WeakKeyDictionary()
        self._loaded_ahead: dict[str, Any] = {}
        self._compiling: dict[str, threading.Lock] = defaultdict(threading.Lock)
        # Inner `jax.jit`s cache their traces. This keeps those made ahead apart from the real ones.
        self._ahead = jax.make_user_context(None)

    def register(self, function: "ElasticJit") -> None:
        self.functions[function.name] = function
        self._known[function] = {}

    def enter(self, generation: Generation, agents: Sequence[Address]) -> None:
        self.generation, self.library.peers = generation, agents

    def leave(self, loaded_ahead: dict[str, Any]) -> None:
        """`loaded_ahead` has, by digest, the executables that are on the next generation's devices already."""
        self._loaded_ahead = loaded_ahead

    def known(self) -> list[tuple[str, Signature, Program]]:
        functions = list(self.functions.items())
        return [(name, *each) for name, function in functions for each in self._known.get(function, {}).items()]

    def is_confirmed(self, program: Program, from_peers: bool = True) -> bool:
        return program.is_confirmed or self.library.get(f"confirmed/{program.digest}", from_peers) is not None

    def compiled(self, digest: str) -> bytes | None:
        """Waits if this worker is compiling it."""
        with self._compiling[digest]:
            return self.library.get(digest)

    def executable(self, function: "ElasticJit", called: Signature, mesh: Mesh) -> Callable[..., Any]:
        generation, began = self.generation, time.monotonic()
        assert generation is not None
        program, executable, from_scratch = self._known.get(function, {}).get(called), None, False
        if program and (self.is_confirmed(program) or self._leader_confirms(generation, program)):
            executable = self._load(program, mesh)
        if executable is None:
            trace = Trace(mesh)
            lowered = function.lower_for(called, trace)
            program = _identify(function, called, lowered, is_confirmed=True)
            if program and not trace.is_personal and function in self._known:
                self._remember(function, called, program)
                others = self.library.peers if generation.seat.rank == 0 else ()
                threads.start(self.library.put, f"confirmed/{program.digest}", b"", others)
            if not (executable := self._load(program, mesh) if program else None):
                patience = _LEADER_SECONDS + time.monotonic() - began
                compiling = threads.submit(self._compile_once, generation, program, lowered, mesh, patience)
                executable, from_scratch = generation.wait(compiling), True
        if generation.seat.rank == 0:
            self._link.record(Compiled(function.name, time.monotonic() - began, from_scratch))
        if called in self._known.get(function, {}):
            self._on_use(function, called, mesh)
        return executable

    def trace_ahead(self, function: "ElasticJit", called: Signature, mesh: AnyMesh) -> tuple[Program | None, Any]:
        if called in self._known[function]:
            return self._known[function][called], None
        began = time.monotonic()
        lowered, trace = self.lower_ahead(function, called, mesh)
        program = None if trace.is_personal else _identify(function, called, lowered, is_confirmed=False)
        if program and called not in self._known[function]:
            self._remember(function, called, replace(program, tracing_seconds=time.monotonic() - began))
        return program, lowered

    def lower_ahead(self, function: "ElasticJit", called: Signature, mesh: AnyMesh) -> tuple[Any, Trace]:
        trace = Trace(mesh, is_ahead=True)
        with self._ahead(called.slice_count):
            return function.lower_for(called, trace), trace

    def compile_ahead(self, program: Program, lowered: Any) -> None:
        with self._compiling[program.digest]:
            self._compile(program, lowered, self.library.peers)

    def _leader_confirms(self, generation: Generation, program: Program) -> bool:
        """One trace is enough, and is quicker alone where slices share cores."""
        deadline = time.monotonic() + program.tracing_seconds
        while generation.seat.rank and time.monotonic() < deadline and not generation.has_ended:
            time.sleep(_POLL_SECONDS)
            if self.is_confirmed(program, from_peers=False):
                return True
        return False

    def _compile_once(
        self, generation: Generation, program: Program | None, lowered: Any, mesh: Mesh, patience: float
    ) -> Any:
        """The leader compiles for all whose program is the same as its own."""
        if program is None:
            return lowered.compile()
        notice = f"compiling/{generation.seat.generation}/{program.digest}"
        if generation.seat.rank == 0:
            self.library.put(notice, b"busy", self.library.peers)
            try:
                with self._compiling[program.digest]:  # The loss may have come while it was compiled ahead.
                    return self._load(program, mesh) or self._compile(program, lowered, self.library.peers)
            finally:
                self.library.put(notice, b"done", self.library.peers)
        deadline = time.monotonic() + patience
        while (word := self.library.get(notice, from_peers=False)) != b"done" and not generation.has_ended:
            if word is None and time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        if generation.has_ended:
            raise Interrupted
        return self._load(program, mesh) or self._compile(program, lowered, ())

    def _remember(self, function: "ElasticJit", called: Signature, program: Program) -> None:
        known = {**self._known[function], called: program}
        self._known[function] = dict(list(known.items())[-_MOST_SIGNATURES:])

    def _load(self, program: Program, mesh: Mesh) -> Callable[..., Any] | None:
        with best_effort():
            if ready := self._loaded_ahead.get(program.digest):
                return ready
            if content := self.library.get(program.digest):
                return program.load(content, list(mesh.devices.flat))
        return None

    def _compile(self, program: Program, lowered: Any, share_with: Sequence[Address]) -> Any:
        executable, serialized = executables.compile_and_serialize(lowered)
        if serialized:
            self.library.put(program.digest, serialized, share_with)
        return executable


def _identify(function: "ElasticJit", called: Signature, lowered: Any, is_confirmed: bool) -> Program | None:
    if (details := compilation.beyond_the_text(lowered)) is None:
        return None
    texts = lowered.as_text(), details, function.name, repr(function.options), str(called), _machine()
    digest = hashlib.sha256("\0".join(texts).encode()).hexdigest()
    return Program(digest, lowered.in_tree, lowered.out_tree, is_confirmed)


@functools.cache
def _machine() -> str:
    """What the compiler targets. Slices need not be alike."""
    device = jax.local_devices()[0]
    instructions = np.show_config(mode="dicts")["SIMD Extensions"]
    return repr(
        (jax.__version__, device.client.platform_version, device.device_kind, instructions, os.getenv("XLA_FLAGS"))
    )


@contextlib.contextmanager
def best_effort() -> Any:
    """Whatever cannot be prepared is compiled when it is needed."""
    try:
        yield
    except Exception:
        logger.debug("Preparing an executable failed.", exc_info=True)
