"""Packing: the decisions of all slots as one stream, cut into dense rows. Only indices move."""

import chex
import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.arrays.packed import positions
from jaxrl.runtime import collectives


class PackedRows(struct.PyTreeNode):
    """Arrays are `[row, step]`. There are rows for a full rollout, of which the first `filled` are in use."""

    index: jax.Array  # into the flattened [1 + time, world, slot]
    valid: jax.Array
    reload: jax.Array  # start from the memory that was stored when acting
    filled: jax.Array


def pack(ready: jax.Array, decided: jax.Array, ended: jax.Array, length: int) -> PackedRows:
    """PackedRows of `length` from the `ready` decisions, slot by slot and in order of time within a slot.

    Memory flows from one step of a row to the next only if they are successive decisions of one life in
    this rollout. The arguments are `[1 + time, world, slot]`, where row 0 was carried over.
    """
    chex.assert_rank(ready, 3)
    chex.assert_equal_shape([ready, decided, ended])
    times, slots = len(ready), ready[0].size

    def slot_major(flags: jax.Array) -> jax.Array:
        return flags.reshape(times, slots).T.ravel()

    # A count that rises by 1 at each decision, and by 1 more at anything that memory must not flow across.
    barrier = jnp.roll(ended, 1, axis=0).at[:2].set(True)
    counter = jnp.cumsum(slot_major(decided.astype(jnp.int32) + barrier))
    stream = _stream(slot_major(ready), length)
    valid = stream < ready.size
    stream = jnp.where(valid, stream, 0)
    follows = (jnp.diff(counter[stream], axis=1) == 1) & valid[:, :-1]
    return PackedRows(
        index=(stream % times) * slots + stream // times,
        valid=valid,
        reload=~valid | ~jnp.pad(follows, ((0, 0), (1, 0))),
        filled=valid.any(1).sum(dtype=jnp.int32),
    )


def _stream(flags: jax.Array, length: int) -> jax.Array:
    """`positions` as rows. A device begins where the one before left off, so rows are cut as on one device."""
    rows = -(-len(flags) // length) + (collectives.device_count() > 1)
    stream = positions(flags, rows * length)
    return jnp.roll(stream, collectives.total_before(flags.sum()) % length).reshape(rows, length)


def shuffle(rows: PackedRows, key: jax.Array) -> jax.Array:
    """The numbers of the filled rows in random order, then the rest."""
    count = len(rows.index)
    return jnp.argsort(jnp.where(jnp.arange(count) < rows.filled, jax.random.uniform(key, (count,)), 2))


def minibatch_count(rows: PackedRows, size: int) -> jax.Array:
    """All devices take as many steps as the fullest needs."""
    return collectives.largest((rows.filled + size - 1) // size)


def minibatch(rows: PackedRows, order: jax.Array, number: jax.Array, count: jax.Array, size: int) -> PackedRows:
    """Minibatch `number` of `count`, of at most `size` rows, as `[step, row]`.

    The rows are dealt out like cards, so no minibatch has more than one row more than another.
    """
    places = number + count * jnp.arange(size)
    used = places < rows.filled
    length = rows.index.shape[1]
    # Entry by entry: whole rows would have to be transposed, and on a GPU so would much that is computed from them.
    entries = order[jnp.where(used, places, 0)] * length + jnp.arange(length)[:, None]
    index, valid, reload = (array.ravel()[entries] for array in (rows.index, rows.valid, rows.reload))
    return PackedRows(index, valid & used, reload, used.sum())
