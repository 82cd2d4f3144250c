"""A causal Transformer block with rotary positions and a sliding window, for signals that come in chunks."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Int

from audiolm_jax.layers.convolutions import History, Signal
from audiolm_jax.layers.linear import Linear, product
from audiolm_jax.layers.norms import LayerNorm
from audiolm_jax.layers.rotary import rotate


@dataclasses.dataclass(eq=False)
class WindowedBlock(nnx.Module):
    attention_norm: LayerNorm
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    attention_scale: nnx.Param
    mlp_norm: LayerNorm
    up: Linear
    down: Linear
    mlp_scale: nnx.Param
    heads: int
    window: int  # a query sees this many steps, its own included
    rotary_base: float

    def __call__(self, x: Signal, history: History, elapsed: Int[Array, ""]) -> Signal:
        """`elapsed` counts the steps in earlier chunks."""
        x += self.attention_scale[...] * self._attend(self.attention_norm(x), history, elapsed)
        return x + self.mlp_scale[...] * self.down(jax.nn.gelu(self.up(self.mlp_norm(x)), approximate=False))

    def _attend(self, x: Signal, history: History, elapsed: Array) -> Signal:
        batch, time, _ = x.shape
        past = self.window - 1
        query, key, value = (
            layer(x).reshape(batch, time, self.heads, -1) for layer in (self.query, self.key, self.value)
        )
        # Positions count from the chunk's start, so angles are as exact an hour in as at first.
        query = rotate(query, 0, self.rotary_base) / math.sqrt(query.shape[-1])
        key = rotate(history.prepend(key, past), -past, self.rotary_base)
        value = history.prepend(value, past)
        key_at = jnp.arange(-past, time)
        distance = jnp.arange(time)[:, None] - key_at
        visible = (distance >= 0) & (distance <= past) & (key_at >= -elapsed)
        scores = product("bhqd,bhkd->bhqk", query.swapaxes(1, 2), key.swapaxes(1, 2))
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        mixed = product("bhqk,bhkd->bhqd", weights, value.swapaxes(1, 2))
        return self.out(mixed.swapaxes(1, 2).reshape(batch, time, -1))
