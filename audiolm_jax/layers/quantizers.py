"""Vector quantization, always in full float32: a rounded distance would pick another code."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from audiolm_jax.layers.linear import by_rows


def nearest(
    x: Float[Array, "... frames width"], codebook: Float[Array, "codes width"]
) -> Int[Array, "... frames"]:
    likeness = by_rows(x.reshape(-1, x.shape[-1]), codebook)
    return jnp.argmin(jnp.square(codebook).sum(-1) - 2 * likeness, axis=-1).reshape(x.shape[:-1])


def sums_by_code(
    x: Float[Array, "frames width"], codes: Int[Array, "frames"], size: int
) -> tuple[Float[Array, "codes width"], Int[Array, "codes"]]:
    """With the counts."""
    return jax.ops.segment_sum(x, codes, size), jnp.bincount(codes, length=size)


def lloyd(x: Float[Array, "frames width"], centroids: Float[Array, "codes width"], iterations: int) -> Array:
    """k-means from those centroids. One that has no frames stays."""

    def improve(_: Array, centroids: Array) -> Array:
        sums, counts = sums_by_code(x, nearest(x, centroids), len(centroids))
        return jnp.where(counts[:, None] > 0, sums / jnp.maximum(counts[:, None], 1), centroids)

    return lax.fori_loop(0, iterations, improve, centroids)


def drawn(x: Float[Array, "frames width"], count: int, key: PRNGKeyArray) -> Float[Array, "codes width"]:
    """Random frames, none twice unless there are too few."""
    return x[jnp.resize(jax.random.permutation(key, len(x)), (count,))]


def residual_codes(
    x: Float[Array, "... frames width"],
    codebooks: Float[Array, "all_levels codes width"],
    levels: int | None = None,
) -> Int[Array, "... frames levels"]:
    """Each level quantizes what the levels before it left. Slicing `codebooks` instead would copy them."""

    def quantize(residual: Array, level: Array) -> tuple[Array, Array]:
        codes = nearest(residual, codebooks[level])
        return residual - codebooks[level, codes], codes

    return jnp.moveaxis(lax.scan(quantize, x, jnp.arange(len(codebooks))[:levels])[1], 0, -1)


def summed_vectors(
    codes: Int[Array, "... levels"], codebooks: Float[Array, "all_levels codes width"]
) -> Float[Array, "... width"]:
    return codebooks[jnp.arange(codes.shape[-1]), codes].sum(-2)
