"""Running a CPU executable for no result, on a backend that JAX does not know of yet."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax._src import core, sharding_impls

from pathwaysutils._private import shards

_MOST_BYTES = 256 << 20


def is_harmless(compiled: jax.stages.Compiled) -> bool:
    """Whether it needs little memory, and is sure to end whatever its arguments."""
    size = sum(
        math.prod(sharding.shard_shape(aval.shape)) * aval.dtype.itemsize * len(sharding.addressable_devices)
        for aval, sharding in _arguments(compiled)
    )
    if size > _MOST_BYTES or not (text := compiled.as_text()):
        return False
    return " custom-call(" not in text and text.count(" while(") == text.count('"known_trip_count"')


def run_on_zeros(compiled: Any) -> None:
    def zeros(aval: Any, sharding: Any) -> jax.Array:
        devices = sharding._addressable_device_assignment
        pieces = [np.zeros(sharding.shard_shape(aval.shape), aval.dtype) for _ in devices]
        return shards.assemble(aval.shape, sharding, pieces, devices, weak_type=False)

    results = compiled._executable.xla_executable.execute_sharded([zeros(*each) for each in _arguments(compiled)])
    jax.block_until_ready(results.disassemble_into_single_device_arrays())


def _arguments(compiled: Any) -> Iterator[tuple[Any, Any]]:
    executable = compiled._executable
    for aval, sharding in zip(executable.in_avals, executable._in_shardings, strict=True):
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
            yield core.physical_aval(aval), sharding_impls.physical_sharding(aval, sharding)
        else:
            yield aval, sharding
