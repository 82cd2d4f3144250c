"""The decoder-only Transformer of the autoregressive stages: pre-norm, ReLU, and one table of T5 biases."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from audiolm_jax import sharding
from audiolm_jax.layers import attend, attention
from audiolm_jax.layers.attention import Heads, Starts
from audiolm_jax.layers.cache import Cache, ring_bias
from audiolm_jax.layers.dropout import NO_DROPOUT, Dropout, RowKeys
from audiolm_jax.layers.linear import Linear, activation
from audiolm_jax.layers.norms import RMSNorm
from audiolm_jax.layers.stack import Hidden, TransformerConfig, by_example, run_stacked, stacked, unstacked
from audiolm_jax.runtime import ComputeType


def transformer_flops(config: TransformerConfig, time: int) -> int:
    """Of the forward pass's products on one sequence, with causal attention at half."""
    weights = config.width * (4 * config.width + 2 * config.mlp_width)
    return config.layers * 2 * time * (weights + time * config.width)


@jax.custom_jvp
def _relu(x: Array) -> Array:
    """Its gradient needs only its result, which the next product keeps anyway."""
    return jnp.maximum(x, 0)


_relu.defjvps(lambda tangent, result, _: jnp.where(result > 0, tangent, 0))


class Block(nnx.Module):
    def __init__(self, config: TransformerConfig, dtype: ComputeType, rngs: nnx.Rngs) -> None:
        width, residual_gain = config.width, 1 / math.sqrt(2 * config.layers)
        self.heads = config.heads
        self.attention_norm, self.mlp_norm = RMSNorm(width), RMSNorm(width)
        self.query, self.key, self.value = (
            Linear.random(rngs, width, width, dtype, ("heads", "embed")) for _ in range(3)
        )
        self.out = Linear.random(rngs, width, width, dtype, ("embed", "heads"), residual_gain)
        self.up = Linear.random(rngs, width, config.mlp_width, dtype, ("mlp", "embed"))
        self.down = Linear.random(rngs, config.mlp_width, width, dtype, ("embed", "mlp"), residual_gain)

    def __call__[Kept](
        self, x: Hidden, mix: Callable[[Heads, Heads, Heads], tuple[Heads, Kept]], drop: Dropout
    ) -> tuple[Hidden, Kept]:
        """Training, prefill and decoding differ only in `mix`, and in what that keeps."""
        normed = activation(self.attention_norm(x), self.query.dtype)
        query, key, value = (self._heads(part.inner(normed)) for part in (self.query, self.key, self.value))
        # Dropping attention weights with one mask for all queries is dropping rows of the values.
        mixed, kept = mix(query, key, drop(value, shared_axis=3))
        x += drop(by_example(self.out.inner(mixed.swapaxes(1, 2).reshape(x.shape))))
        hidden = sharding.constrained(self.up.inner(self.mlp_norm(x)), "batch", None, "mlp")
        return x + drop(by_example(self.down.inner(_relu(drop(hidden))))), kept

    def _heads(self, x: Hidden) -> Heads:
        split = x.reshape(*x.shape[:2], self.heads, -1)
        return sharding.constrained(split, "batch", None, "heads", None).swapaxes(1, 2)


def _initial_bias(heads: int) -> attention.BiasTable:
    """From a head that looks nearby to one that looks everywhere. From zero, a short run learns little."""
    return -jnp.linspace(8, 0, heads)[:, None] * jnp.linspace(0, 1, attention.BUCKETS)


class Transformer(nnx.Module):
    def __init__(self, config: TransformerConfig, dtype: ComputeType, rngs: nnx.Rngs) -> None:
        self.config, self.dtype = config, dtype
        self.relative_bias = sharding.parameter(_initial_bias(config.heads), "heads", None)
        self.blocks = stacked(functools.partial(Block, config, dtype), config.layers, rngs)
        self.final_norm = RMSNorm(config.width)

    def __call__(
        self, x: Hidden, dropout_keys: RowKeys | None = None, starts: Starts | None = None
    ) -> Hidden:
        tile, time = attention.band(self.relative_bias[...]), x.shape[1]
        margins = (0, 0), (0, attend.padding(time))  # once here costs less than in each layer
        x = jnp.pad(activation(x, self.dtype), (*margins, (0, 0)))
        starts = None if starts is None else jnp.pad(starts, margins)

        def mix(query: Heads, key: Heads, value: Heads) -> tuple[Heads, None]:
            return attend.causal(query, key, value, tile, starts, self.dtype), None

        def layer(block: Block, x: Hidden, drop: Dropout) -> Hidden:
            return block(x, mix, drop)[0]

        x, drop = run_stacked(self.blocks, layer, x, self.config, dropout_keys)
        return drop(self.final_norm(x[:, :time]))


class CachedTransformer(nnx.Module):
    """A trained Transformer, one position at a time."""

    def __init__(self, trained: Transformer) -> None:
        self.dtype, self.relative_bias, self.final_norm = (
            trained.dtype,
            trained.relative_bias,
            trained.final_norm,
        )
        self.blocks = nnx.List(unstacked(trained.blocks, trained.config.layers))

    def prefill(self, x: Hidden, position: Int[Array, "batch"]) -> list[Cache]:
        """Caches in which each row goes on at its `position`. What x holds from there on is ignored."""
        tile, caches = attention.band(self.relative_bias[...]), []

        def mix(query: Heads, key: Heads, value: Heads) -> tuple[Heads, Cache]:
            cache = Cache.from_prefill(key, value, position, self.dtype)
            return attend.causal(query, key, value, tile, None, self.dtype), cache

        x = activation(x, self.dtype)
        for block in self.blocks:
            x, cache = block(x, mix, NO_DROPOUT)
            caches.append(cache)
        return caches

    def step(
        self,
        x: Float[Array, "batch width"],
        caches: list[Cache],
        position: Int[Array, "batch"],
    ) -> tuple[Float[Array, "batch width"], list[Cache]]:
        bias = ring_bias(self.relative_bias[...], caches[0].keys.shape[2], position)
        x, updated = activation(x[:, None], self.dtype), []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block(
                x,
                functools.partial(cache.attend, bias=bias, furthest=position.max(), dtype=self.dtype),
                NO_DROPOUT,
            )
            updated.append(cache)
        return self.final_norm(x[:, 0]), updated
