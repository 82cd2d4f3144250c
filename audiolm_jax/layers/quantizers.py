"""Vector quantization, always in full float32: a rounded distance would pick another code."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from audiolm_jax.layers.linear import product


def nearest(
    x: Float[Array, "... frames width"], codebook: Float[Array, "codes width"]
) -> Int[Array, "... frames"]:
    return jnp.argmin(jnp.square(codebook).sum(-1) - 2 * product("...fw,cw->...fc", x, codebook), axis=-1)


def residual_codes(
    x: Float[Array, "... frames width"], codebooks: Float[Array, "levels codes width"]
) -> Int[Array, "... frames levels"]:
    """Each level quantizes what the levels before it left."""

    def quantize(residual: Array, codebook: Array) -> tuple[Array, Array]:
        codes = nearest(residual, codebook)
        return residual - codebook[codes], codes

    return jnp.moveaxis(lax.scan(quantize, x, codebooks)[1], 0, -1)


def summed_vectors(
    codes: Int[Array, "... levels"], codebooks: Float[Array, "all_levels codes width"]
) -> Float[Array, "... width"]:
    return codebooks[jnp.arange(codes.shape[-1]), codes].sum(-2)
