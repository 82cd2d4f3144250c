"""The keys and values of one layer during decoding.

The cache is a ring in which each row is turned to end where the longest does. So a step writes the same slot
in every row, however long each row's prompt was, and no row has anything past the longest's position.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, Shaped

from audiolm_jax.layers import attention
from audiolm_jax.layers.attention import Heads
from audiolm_jax.layers.linear import by_rows
from audiolm_jax.runtime import ComputeType, on_cpu

# To update one slot of a bfloat16 array, XLA's CPU back end converts all of it. It leaves bits alone.
_STORED_AS = {"float32": jnp.float32, "bfloat16": jnp.uint16}
_CPU_SPAN = 256  # a CPU reads only the written slots, rounded up to so many. On a GPU, a branch costs a sync


def _stored(x: Array, dtype: ComputeType) -> Array:
    return x.astype(dtype).view(_STORED_AS[dtype])


class Cache(NamedTuple):
    keys: Shaped[Array, "batch heads slots depth"]
    values: Shaped[Array, "batch heads depth slots"]

    @classmethod
    def from_prefill(
        cls, keys: Heads, values: Heads, position: Int[Array, "batch"], dtype: ComputeType
    ) -> Self:
        """`position` is where each row goes on."""
        turn, shift = jax.vmap(functools.partial(jnp.roll, axis=1)), position.max() - position
        return cls(turn(_stored(keys, dtype), shift), turn(_stored(values, dtype), shift).mT)

    def attend(
        self, query: Heads, key: Heads, value: Heads, bias: Array, furthest: Array, dtype: ComputeType
    ) -> tuple[Heads, Cache]:
        """Adds one position to each row and attends from it. `furthest` is the longest row's."""
        slots, query = self.keys.shape[2], attention.scaled(query).astype(dtype)
        keys = lax.dynamic_update_slice_in_dim(self.keys, _stored(key, dtype), furthest % slots, axis=2)
        values = lax.dynamic_update_slice_in_dim(
            self.values, _stored(value, dtype).mT, furthest % slots, axis=3
        )

        def to_first(count: int) -> Heads:
            scores = by_rows(query, keys[:, :, :count].view(dtype))
            weights = jax.nn.softmax(scores + bias[..., :count])
            return by_rows(weights.astype(dtype), values[..., :count].view(dtype))

        span = _CPU_SPAN if on_cpu() else slots
        branches = [functools.partial(to_first, start + span) for start in range(0, slots, span)]
        return lax.switch(furthest // span, branches), Cache(keys, values)


def ring_bias(
    table: attention.BiasTable, slots: int, position: Int[Array, "batch"]
) -> Float[Array, "batch heads 1 slots"]:
    """The bias from `position`, with the slots that are not yet written hidden."""
    distance = (position.max() - jnp.arange(slots)) % slots
    written = distance <= position[:, None, None, None]
    return jnp.where(written, attention.bias_at(table, distance)[:, None], -jnp.inf)
