"""Chooses tokens. The settings are traced values, so changing them compiles nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

Logits = Float[Array, "batch classes"]

TEMPERATURES = {"semantic": 0.6, "coarse": 0.8, "fine": 0.6, "soundstorm": 1.0}  # AudioLM's, and one of ours


class Settings(NamedTuple):
    temperature: float | Array
    top_k: int
    top_p: float
    passes: tuple[int, ...] = ()  # SoundStorm's, where they are not the model's own


def truncated(logits: Logits, top_k: int, top_p: float) -> Logits:
    """Keeps the `top_k` likeliest, and of those the fewest whose probabilities reach `top_p`."""
    ranked = -jnp.sort(-logits, axis=-1)
    ranked = jnp.where((top_k == 0) | (jnp.arange(ranked.shape[-1]) < top_k), ranked, -jnp.inf)
    odds = jax.nn.softmax(ranked)
    kept = (odds.cumsum(-1) - odds < top_p) & (odds > 0)
    return jnp.where(logits < jnp.where(kept, ranked, jnp.inf).min(-1, keepdims=True), -jnp.inf, logits)


def sample(logits: Logits, keys: PRNGKeyArray, settings: Settings) -> Int[Array, "batch"]:
    """Each row draws from its own key, so its neighbours in the batch do not change it."""
    temperature, top_k, top_p, _ = settings
    scaled = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(temperature, 1e-12)
    # Sorting costs more than a small model's step, so it runs only when it is asked for.
    scaled = lax.cond((top_k > 0) | (top_p < 1), lambda: truncated(scaled, top_k, top_p), lambda: scaled)
    return jax.vmap(jax.random.categorical)(keys, scaled)
