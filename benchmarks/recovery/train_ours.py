"""Usage: pathwaysutils run train_ours.py WORKLOAD [SECONDS BETWEEN CHECKPOINTS]. All else is the default."""

import datetime
import os
import sys

from jax.sharding import PartitionSpec as P

import pathwaysutils
from benchmarks.recovery import journal
from benchmarks.recovery.workloads import WORKLOADS
from pathwaysutils import elastic

workload = WORKLOADS[sys.argv[1]]
pathwaysutils.initialize()
manager = elastic.Manager()
options = {"checkpoint_every": datetime.timedelta(seconds=float(sys.argv[2]))} if sys.argv[2:] else {}
store = elastic.StateStore(manager, **options)
train_step = manager.jit(workload.update, donate_argnums=0)


@manager.elastic_retry(minimum_slice_count=1)
def train() -> None:
    step, state = store.restore(workload.init, elastic.fsdp if workload.is_sharded else P())
    place = manager.active_slice_count, manager.membership.generation, int(os.environ["PATHWAYSUTILS_SLICE_INDEX"])
    while True:
        state, loss = train_step(state, *manager.shard_batch(workload.load_batch(step)))
        step += 1
        float(loss)
        journal.note(step, *place)
        store.commit(step, state)


train()
