"""A vector for each code: an embedding table, or the weights of an output head."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from audiolm_jax import sharding
from audiolm_jax.layers.linear import project
from audiolm_jax.models.layout import IdRange
from audiolm_jax.runtime import ComputeType


class CodeVectors(nnx.Variable):
    """The tokenizer's own vector for each code. They are stored with the model and never trained."""


def standardised(vectors: Float[np.ndarray, "levels codes depth"]) -> Float[np.ndarray, "levels codes depth"]:
    """Each level centred and scaled to unit variance."""
    centred = vectors - vectors.mean(1, keepdims=True)
    return centred / centred.std((1, 2), keepdims=True).clip(min=1e-12)


class CodeTable(nnx.Module):
    """Either free, or a learnt projection of the tokenizer's vectors.

    Through the projection, codes that sound alike share what is learnt about them. That matters when
    the corpus shows each code only a few times.
    """

    def __init__(self, ids: IdRange, width: int, depth: int | None, scale: float, rngs: nnx.Rngs) -> None:
        if depth is None:
            self.weight = sharding.parameter(rngs.normal((ids.levels, ids.size, width)) * scale, "vocab", "embed")
        else:
            weight = rngs.normal((ids.levels, width, depth)) * scale / math.sqrt(depth)
            self.weight = sharding.parameter(weight, "embed", None)

    def __call__(self, vectors: CodeVectors | None, dtype: ComputeType) -> Float[Array, "levels codes width"]:
        return self.weight[...] if vectors is None else project(vectors[...], self.weight[...], dtype)


def placeholder(ids: IdRange, depth: int | None) -> CodeVectors | None:
    return None if depth is None else CodeVectors(jnp.zeros((ids.levels, ids.size, depth)))
