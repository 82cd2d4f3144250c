"""Chooses tokens. The settings are traced values, so changing them compiles nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from audiolm_jax.layers.linear import product
from audiolm_jax.layers.quantizers import nearest
from audiolm_jax.models import code_table
from audiolm_jax.models.spec import Spec
from audiolm_jax.storage.bundles import Sampling

Logits = Float[Array, "batch classes"]

TEMPERATURES = {"semantic": 0.6, "coarse": 0.8, "fine": 0.6, "soundstorm": 1.0}  # AudioLM's, and one of ours


class Settings(NamedTuple):
    temperature: float | Array
    top_k: int
    top_p: float
    spread: float = 1.0
    passes: tuple[int, ...] = ()  # SoundStorm's, where they are not the model's own


def can_pull(spec: Spec) -> bool:
    """Only a codec's codes have a meaningful mean, and only where the stage keeps their vectors."""
    return (
        spec.tokens.target.stream == "acoustic" and spec.target_depth is not None and not spec.tokens.has_end
    )


def vectors_to_pull(model: Any) -> Float[Array, "levels classes depth"] | None:
    return code_table.unwhitened(model.target_vectors) if can_pull(model.spec) else None


def usual(spec: Spec) -> Sampling:
    """docs/recipes.md has what pulling is worth."""
    return Sampling(TEMPERATURES[spec.tokens.stage], spread=0 if can_pull(spec) else 1)


def truncated(logits: Logits, top_k: int, top_p: float) -> Logits:
    """Keeps the `top_k` likeliest, and of those the fewest whose probabilities reach `top_p`."""
    ranked = -jnp.sort(-logits, axis=-1)
    ranked = jnp.where((top_k == 0) | (jnp.arange(ranked.shape[-1]) < top_k), ranked, -jnp.inf)
    odds = jax.nn.softmax(ranked)
    kept = (odds.cumsum(-1) - odds < top_p) & (odds > 0)
    return jnp.where(logits < jnp.where(kept, ranked, jnp.inf).min(-1, keepdims=True), -jnp.inf, logits)


def _scaled(logits: Logits, settings: Settings) -> Logits:
    temperature, top_k, top_p, *_ = settings
    scaled = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(temperature, 1e-12)
    # Sorting costs more than a small model's step, so it runs only when it is asked for.
    return lax.cond((top_k > 0) | (top_p < 1), lambda: truncated(scaled, top_k, top_p), lambda: scaled)


def sample(logits: Logits, keys: PRNGKeyArray, settings: Settings) -> Int[Array, "batch"]:
    """Each row draws from its own key, so its neighbours in the batch do not change it."""
    return jax.vmap(jax.random.categorical)(keys, _scaled(logits, settings))


def pulled(
    codes: Int[Array, "batch"], logits: Logits, vectors: Float[Array, "classes depth"], settings: Settings
) -> Int[Array, "batch"]:
    """The codes nearest to a point between each one's vector and the mean vector of its distribution.

    A weak model spreads its odds over hundreds of codes, so a draw is mostly noise, and so is the likeliest
    code. Their mean holds what the model knows.
    """

    def moved() -> Array:
        mean = product("bc,cd->bd", jax.nn.softmax(_scaled(logits, settings)), vectors)
        return nearest(mean + settings.spread * (vectors[codes] - mean), vectors)

    return lax.cond(settings.spread < 1, moved, lambda: codes)
