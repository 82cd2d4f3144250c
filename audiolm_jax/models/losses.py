"""Losses as sums and counts, which add up exactly over microbatches, devices and steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int


class Total(NamedTuple):
    sum: Array
    weight: Array


Metrics = dict[str, Total]


def total(values: Float[Array, "..."], real: Bool[Array, "..."]) -> Total:
    return Total(jnp.where(real, values, 0).sum(), real.sum(dtype=jnp.float32))


def by_level(nats: Float[Array, "levels ..."], real: Bool[Array, "levels ..."], first_level: int) -> Metrics:
    return {f"loss_level_{first_level + at}": total(nats[at], real[at]) for at in range(len(nats))}


def cross_entropy(logits: Float[Array, "... classes"], labels: Int[Array, "..."]) -> tuple[Array, Array]:
    """The loss in nats, and the log of softmax's denominator, which the z-loss keeps near zero."""
    log_norm = jax.nn.logsumexp(logits, axis=-1)
    return log_norm - jnp.take_along_axis(logits, labels[..., None], axis=-1)[..., 0], log_norm
