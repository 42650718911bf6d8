import itertools

import jax
import numpy as np
import pytest

from jaxrl.ppo.packing import minibatch, minibatch_count, pack, shuffle

SHAPE, LENGTH, SIZE = (12, 3, 5), 7, 4


@jax.jit
def epoch(ready, decided, ended, key):
    rows = pack(ready, decided, ended, LENGTH)
    count = minibatch_count(rows, SIZE)
    return count, jax.vmap(lambda number: minibatch(rows, shuffle(rows, key), number, count, SIZE))(np.arange(8))


@pytest.mark.parametrize(("seed", "occupancy"), list(enumerate([0, 0.01, 0.1, 0.3, 0.5, 0.8, 1, 1])))
def test_an_epoch_holds_each_ready_decision_once_and_memory_flows_only_within_a_life(seed, occupancy):
    rng = np.random.default_rng(seed)
    decided, ended = rng.random(SHAPE) < occupancy, rng.random(SHAPE) < 0.15
    ready = decided & (rng.random(SHAPE) < (1 if seed == 7 else 0.9))
    count, batches = jax.device_get(epoch(ready, decided, ended, jax.random.key(seed)))
    index, valid, reload, filled = (
        part[:count] for part in (batches.index, batches.valid, batches.reload, batches.filled)
    )

    assert sorted(index[valid]) == np.flatnonzero(ready).tolist()
    assert count == np.ceil(np.ceil(ready.sum() / LENGTH) / SIZE)
    assert count == 0 or np.ptp(filled) <= 1
    assert reload[:, 0].all()
    for batch, step, row in itertools.product(range(count), range(1, LENGTH), range(SIZE)):
        if valid[batch, step, row]:
            (then, *before), (now, *slot) = (np.unravel_index(i, SHAPE) for i in index[batch, step - 1 : step + 1, row])
            between = ended[then:now, *slot].any() or decided[then + 1 : now, *slot].any()
            assert reload[batch, step, row] == (before != slot or then == 0 or between)
