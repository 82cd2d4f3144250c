"""The Conformer block, with relative keys and a causal convolution. Padding changes no valid frame."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float

from audiolm_jax.layers.convolutions import causal_depthwise
from audiolm_jax.layers.linear import Linear, product
from audiolm_jax.layers.norms import LayerNorm

Frames = Float[Array, "batch frames width"]


@dataclasses.dataclass(eq=False)
class FeedForward(nnx.Module):
    norm: LayerNorm
    up: Linear
    down: Linear

    def __call__(self, x: Frames) -> Frames:
        return self.down(jax.nn.silu(self.up(self.norm(x))))


@dataclasses.dataclass(eq=False)
class RelativeKeyAttention(nnx.Module):
    """Each query also meets a learnt key for the distance, clipped to `left` frames back."""

    norm: LayerNorm
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    distance_keys: nnx.Param
    left: int

    def __call__(self, x: Frames, valid: Bool[Array, "batch frames"]) -> Frames:
        batch, frames, _ = x.shape
        distances, depth = self.distance_keys.shape
        dtype = self.query.dtype
        x = self.norm(x)
        query, key, value = (
            part.reshape(batch, frames, -1, depth).swapaxes(1, 2).astype(dtype)
            for part in (self.query(x) / math.sqrt(depth), self.key(x), self.value(x))
        )
        by_distance = product("bhqd,rd->bhqr", query, self.distance_keys[...].astype(dtype))
        distance = jnp.clip(jnp.arange(frames) - jnp.arange(frames)[:, None] + self.left, 0, distances - 1)
        scores = product("bhqd,bhkd->bhqk", query, key)
        scores += jnp.take_along_axis(by_distance, distance[None, None], axis=-1, mode="promise_in_bounds")
        weights = jax.nn.softmax(jnp.where(valid[:, None, None], scores, -1e30))
        mixed = product("bhqk,bhkd->bhqd", weights.astype(dtype), value)
        return self.out(mixed.swapaxes(1, 2).reshape(batch, frames, -1))


@dataclasses.dataclass(eq=False)
class ConvolutionModule(nnx.Module):
    norm: LayerNorm
    gate: Linear
    taps: nnx.Param
    inner_norm: LayerNorm
    out: Linear

    def __call__(self, x: Frames) -> Frames:
        x = causal_depthwise(jax.nn.glu(self.gate(self.norm(x))), self.taps[...])
        return self.out(jax.nn.silu(self.inner_norm(x)))


@dataclasses.dataclass(eq=False)
class ConformerBlock(nnx.Module):
    first: FeedForward
    attention: RelativeKeyAttention
    convolution: ConvolutionModule
    second: FeedForward
    norm: LayerNorm

    def __call__(self, x: Frames, valid: Bool[Array, "batch frames"]) -> Frames:
        x += self.first(x) / 2
        x += self.attention(x, valid)
        x += self.convolution(x)
        return self.norm(x + self.second(x) / 2)
