"""A vector for each code: an embedding table, or the weights of an output head."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from audiolm_jax import sharding
from audiolm_jax.layers.linear import project
from audiolm_jax.models.layout import IdRange
from audiolm_jax.runtime import ComputeType

_DIRECTIONS, _HIDDEN = 94, 256


class CodeVectors(nnx.Variable):
    """Features of the tokenizer's vector for each code. They are stored with the model and never trained."""


class Unigram(nnx.Variable):
    """Each level's frequencies in the training data, with the end's last: what a model has to beat."""


def _unit_variance(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    x = x - x.mean(1, keepdims=True)
    return x / x.std(axes, keepdims=True).clip(min=1e-12)


def features(vectors: Float[np.ndarray, "levels codes depth"]) -> Float[np.ndarray, "levels codes features"]:
    """Each level's main directions, half whitened, and squared lengths.

    The lengths let a linear head put a Gaussian around the vector that it expects. Without them it could
    only prefer the codes that lie furthest out in some direction.
    """
    centred = _unit_variance(vectors, (1, 2))
    directions, sizes, _ = np.linalg.svd(centred, full_matrices=False)
    main = _unit_variance((directions * np.sqrt(sizes[:, None]))[..., :_DIRECTIONS], (1, 2))
    lengths = np.stack([np.square(x).sum(-1) for x in (centred, main)], axis=-1)
    return np.concatenate([main, 2 * _unit_variance(lengths, (1,))], axis=-1, dtype=np.float32)


def unwhitened(stored: CodeVectors) -> Float[Array, "levels codes directions"]:
    """The main directions in `features`, back in the proportions that the tokenizer's distances have."""
    main = stored[...][..., :-2]
    return main * main.std(1, keepdims=True)


class CodeTable(nnx.Module):
    """Either free, or a learnt function of the tokenizer's vectors: a projection plus one hidden layer.

    Through that function, codes that sound alike share what is learnt about them. That matters when
    the corpus shows each code only a few times.
    """

    def __init__(
        self,
        ids: IdRange,
        width: int,
        depth: int | None,
        rngs: nnx.Rngs,
        scale: float = 1.0,
        pace: float = 1.0,
    ) -> None:
        """`pace` scales how far one step of Adam moves that function."""
        self.pace = pace
        if depth is None:
            self.weight = sharding.parameter(
                rngs.normal((ids.levels, ids.size, width)) * scale, "vocab", "embed"
            )
        else:

            def drawn(outputs: int, inputs: int, gain: float) -> Array:
                return rngs.normal((ids.levels, outputs, inputs)) * gain / math.sqrt(inputs)

            self.weight = sharding.parameter(drawn(width, depth, scale / pace), "embed", None)
            self.up_weight = sharding.parameter(drawn(_HIDDEN, depth, 1), None, None)
            self.down_weight = sharding.parameter(drawn(width, _HIDDEN, scale / pace), "embed", None)

    @classmethod
    def for_heads(cls, ids: IdRange, width: int, depth: int | None, rngs: nnx.Rngs) -> Self:
        return cls(ids, width, depth, rngs, scale=0.1 / math.sqrt(width), pace=0.3)

    def __call__(self, vectors: CodeVectors | None, dtype: ComputeType) -> Float[Array, "levels codes width"]:
        """Where the table has more levels than the vectors, it goes through them again."""
        weight = self.weight[...]
        if vectors is None:
            return weight
        x = jnp.tile(vectors[...], (len(weight) // len(vectors), 1, 1))
        hidden = jax.nn.relu(project(x, self.up_weight[...], dtype))
        return project(x, weight * self.pace, dtype) + project(
            hidden, self.down_weight[...] * self.pace, dtype
        )


def placeholder(ids: IdRange, depth: int | None) -> CodeVectors | None:
    return None if depth is None else CodeVectors(jnp.zeros((ids.levels, ids.size, depth)))


def uniform(ids: IdRange) -> Unigram:
    return Unigram(jnp.full((ids.levels, ids.size + 1), 1 / (ids.size + 1)))
