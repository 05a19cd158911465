"""What is done ahead of a resize: reserves, rehearsals and compiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pathwaysutils._private import rehearsal
from pathwaysutils.record import events
from tests.runs.harness import Run

# As with a large state, there are only reserves after the first snapshot. In the first generation the workers then
# wait at step 20, some before its commit and the others after it.
RESERVES_ALONE = """
import os, time, model
from pathwaysutils import elastic
from pathwaysutils.elastic import pacing

pacing.Costs.spacing = lambda *_: pacing.Spacing(3600, 0.001)
commit = elastic.StateStore.commit

def commit_and_wait(store, step, *arguments, **keywords):
    waits = step == 20 and not os.path.exists("killed")
    if not (waits and int(os.environ["PATHWAYSUTILS_SLICE_INDEX"]) in {late}):
        commit(store, step, *arguments, **keywords)
    if waits:
        time.sleep(1)
        model.note(waits=True)
        time.sleep(600)

elastic.StateStore.commit = commit_and_wait
"""
# The first worker of slice 2 to rehearse dies in the middle, with the others already in its collective.
NOTED_REHEARSALS = """
import os, time, model
from pathwaysutils._private import rehearsal
run = rehearsal.run_on_zeros

def noted(executable):
    if os.environ["PATHWAYSUTILS_SLICE_INDEX"] == "2" and not os.path.exists("died"):
        open("died", "w").close()
        time.sleep(0.5)
        os.kill(os.getpid(), 9)
    run(executable)
    model.note(rehearsed=True)

rehearsal.run_on_zeros = noted
"""


def training_after(tmp_path, preamble):
    script = tmp_path / "prepared.py"
    script.write_text(f"{preamble}\nimport runpy\nrunpy.run_module('train', run_name='__main__')\n")
    return script


@pytest.mark.parametrize(("late", "restored"), [([], 20), ([2], 19)])
def test_a_loss_goes_back_to_the_newest_reserve_that_the_survivors_have_whole(tmp_path, late, restored):
    script = training_after(tmp_path, RESERVES_ALONE.format(late=late))
    with Run(tmp_path, "--slices", 3, script=script) as run:
        run.wait_for(lambda: len(run.journal("waits")) == 3)
        (tmp_path / "killed").touch()
        run.signal_machines(1)
        run.wait_for(run.rungs)
        run.finish()
    assert run.events(events.Restored)[1].step == restored


def test_a_newcomer_that_dies_in_a_rehearsal_costs_no_step_and_the_next_one_joins(tmp_path):
    with Run(tmp_path, "--slices", 3, script=training_after(tmp_path, NOTED_REHEARSALS)) as run:
        first = run.train_on(3, steps=40)
        run.signal_machines(2)
        grown = run.train_on(3, after=first)
        run.finish()
    assert (tmp_path / "died").exists()
    assert (grown.generation, run.rungs()) == (3, [1])
    assert sorted(entry["slice"] for entry in run.journal("rehearsed")) == [0, 1, 2]


def test_a_larger_size_that_was_never_seen_is_compiled_ahead(tmp_path):
    crash = "import os\nif os.path.exists('away') and os.environ['PATHWAYSUTILS_SLICE_INDEX'] == '1':\n    os.abort()"
    (tmp_path / "away").touch()
    with Run(tmp_path, "--slices", 2, script=training_after(tmp_path, crash)) as run:
        run.train_on(1, steps=40)
        (tmp_path / "away").unlink()
        grown = run.train_on(2)
        run.finish()
    assert [event.from_scratch for event in run.events(events.Compiled) if event.at > grown.at] == [False]


@pytest.mark.parametrize(
    ("function", "size", "is_harmless"),
    [
        (lambda x: jax.lax.fori_loop(0, 9, lambda _, x: jnp.sin(x), x), 4, True),
        (lambda x: jax.lax.while_loop(lambda x: x.sum() < 1, lambda x: 2 * x, x), 4, False),
        (jnp.linalg.cholesky, 4, False),
        (jnp.sin, 10_000, False),
    ],
)
def test_only_what_is_small_and_sure_to_end_is_rehearsed(function, size, is_harmless):
    compiled = jax.jit(function).lower(jax.ShapeDtypeStruct((size, size), np.float32)).compile()
    assert rehearsal.is_harmless(compiled) == is_harmless
