"""The decoder-only Transformer of all three stages: pre-norm, ReLU, and one table of T5 biases."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Annotated, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int, Key
from pydantic import Field, PositiveInt

from audiolm_jax import sharding
from audiolm_jax.errors import UserError
from audiolm_jax.layers import attention
from audiolm_jax.layers.attention import Heads
from audiolm_jax.layers.cache import Cache, ring_bias
from audiolm_jax.layers.linear import Linear
from audiolm_jax.layers.norms import RMSNorm
from audiolm_jax.runtime import ComputeType

Hidden = Float[Array, "batch time width"]
RowKeys = Key[Array, "batch"]  # one for each example, so that how a batch is split changes no mask
Kept = TypeVar("Kept")


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    layers: PositiveInt
    width: PositiveInt
    heads: PositiveInt
    mlp_width: PositiveInt
    dropout_rate: Annotated[float, Field(ge=0, lt=1)] = 0.0
    remat: bool = False  # compute each layer again in the backward pass, to save memory

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"A width of {self.width} cannot be split into {self.heads} heads.")

    def flops(self, time: int) -> int:
        """Of the forward pass's products on one sequence, with causal attention at half."""
        weights = self.width * (4 * self.width + 2 * self.mlp_width)
        return self.layers * 2 * time * (weights + time * self.width)


def _split(keys: RowKeys, count: int) -> Key[Array, "count batch"]:
    return jax.vmap(lambda key: jax.random.split(key, count), out_axes=1)(keys)


def _by_example(x: Hidden) -> Hidden:
    return sharding.constrained(x, "batch", None, None)


class Dropout:
    """As in t5x, one mask serves all positions. With no keys it does nothing."""

    def __init__(self, rate: float = 0.0, keys: RowKeys | None = None) -> None:
        self._rate, self._keys = rate, keys

    def __call__(self, x: Array, shared_axis: int = 1) -> Array:
        if self._keys is None or not self._rate:
            return x
        self._keys, keys = _split(self._keys, 2)
        shape = [1 if axis == shared_axis else size for axis, size in enumerate(x.shape)]
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self._rate, shape[1:]))(keys)
        return x * (kept / (1 - self._rate))


class Block(nnx.Module):
    def __init__(self, config: TransformerConfig, dtype: ComputeType, rngs: nnx.Rngs) -> None:
        width, residual_gain = config.width, 1 / math.sqrt(2 * config.layers)
        self.heads = config.heads
        self.attention_norm, self.mlp_norm = RMSNorm(width), RMSNorm(width)
        # Rows run over (head, part, depth), so that splitting them over devices splits the heads.
        self.qkv = Linear.random(rngs, width, 3 * width, dtype, ("heads", "embed"))
        self.out = Linear.random(rngs, width, width, dtype, ("embed", "heads"), residual_gain)
        self.up = Linear.random(rngs, width, config.mlp_width, dtype, ("mlp", "embed"))
        self.down = Linear.random(rngs, config.mlp_width, width, dtype, ("embed", "mlp"), residual_gain)

    def __call__(
        self, x: Hidden, attend: Callable[[Heads, Heads, Heads], tuple[Heads, Kept]], drop: Dropout
    ) -> tuple[Hidden, Kept]:
        """Training, prefill and decoding differ only in `attend`, and in what that keeps."""
        batch, time, _ = x.shape
        parts = self.qkv(self.attention_norm(x)).reshape(batch, time, self.heads, 3, -1)
        parts = sharding.constrained(parts, "batch", None, "heads", None, None)
        query, key, value = (parts[:, :, :, part].swapaxes(1, 2) for part in range(3))
        # Dropping attention weights with one mask for all queries is dropping rows of the values.
        mixed, kept = attend(query / math.sqrt(query.shape[-1]), key, drop(value, shared_axis=3))
        x += drop(_by_example(self.out(mixed.swapaxes(1, 2).reshape(x.shape))))
        hidden = sharding.constrained(self.up(self.mlp_norm(x)), "batch", None, "mlp")
        return x + drop(_by_example(self.down(drop(jax.nn.relu(hidden))))), kept


def _initial_bias(heads: int) -> attention.BiasTable:
    """From a head that looks nearby to one that looks everywhere. From zero, a short run learns little."""
    return -jnp.linspace(8, 0, heads)[:, None] * jnp.linspace(0, 1, attention.BUCKETS)


class Transformer(nnx.Module):
    """Its layers are stacked and run in a scan, so depth costs no time to compile."""

    def __init__(self, config: TransformerConfig, dtype: ComputeType, rngs: nnx.Rngs) -> None:
        self.config, self.dtype = config, dtype
        self.relative_bias = sharding.parameter(_initial_bias(config.heads), "heads", None)
        keys = jax.random.split(rngs(), config.layers)
        self.blocks = jax.vmap(lambda key: Block(config, dtype, nnx.Rngs(key)))(keys)
        self.final_norm = RMSNorm(config.width)

    def __call__(self, x: Hidden, dropout_keys: RowKeys | None = None) -> Hidden:
        rate, tile = self.config.dropout_rate, attention.band(self.relative_bias[...])
        keys = None if dropout_keys is None else _split(dropout_keys, self.config.layers + 1)

        def attend(query: Heads, key: Heads, value: Heads) -> tuple[Heads, None]:
            return attention.banded_attention(query, key, value, tile, self.dtype), None

        def layer(x: Hidden, inputs: tuple[Block, RowKeys | None]) -> tuple[Hidden, None]:
            block, own_keys = inputs
            return block(x, attend, Dropout(rate, own_keys))

        drop = Dropout(rate, None if keys is None else keys[0])
        policy = jax.checkpoint_policies.save_only_these_names(attention.RESULT)
        body = jax.checkpoint(layer, prevent_cse=False, policy=policy) if self.config.remat else layer
        x, _ = lax.scan(body, drop(_by_example(x)), (self.blocks, None if keys is None else keys[1:]))
        return drop(self.final_norm(x))


class CachedTransformer(nnx.Module):
    """A trained Transformer, one position at a time.

    Its layers lie apart: decoding is bound by reading the weights, and a scan would also copy them.
    """

    def __init__(self, trained: Transformer) -> None:
        self.dtype, self.relative_bias, self.final_norm = (
            trained.dtype,
            trained.relative_bias,
            trained.final_norm,
        )
        layers = range(trained.config.layers)
        self.blocks = nnx.List(jax.tree.map(lambda x, at=at: x[at], trained.blocks) for at in layers)

    def prefill(self, x: Hidden, position: Int[Array, "batch"]) -> list[Cache]:
        """Caches in which each row goes on at its `position`. What x holds from there on is ignored."""
        tile, caches = attention.band(self.relative_bias[...]), []

        def attend(query: Heads, key: Heads, value: Heads) -> tuple[Heads, Cache]:
            cache = Cache.from_prefill(key, value, position, self.dtype)
            return attention.banded_attention(query, key, value, tile, self.dtype), cache

        for block in self.blocks:
            x, cache = block(x, attend, Dropout())
            caches.append(cache)
        return caches

    def step(
        self,
        x: Float[Array, "batch width"],
        caches: list[Cache],
        step: Int[Array, ""],
        position: Int[Array, "batch"],
    ) -> tuple[Float[Array, "batch width"], list[Cache]]:
        """`step` counts from the prefill, and `position` from the start of the sequence."""
        bias = ring_bias(self.relative_bias[...], caches[0].keys.shape[2], step, position)
        x, updated = x[:, None], []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block(
                x, functools.partial(cache.attend, bias=bias, step=step, dtype=self.dtype), Dropout()
            )
            updated.append(cache)
        return self.final_norm(x[:, 0]), updated
