"""Optimizers, and learning rates in t5x's factor strings."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, cast

import jax.numpy as jnp
import optax
from jax import Array
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from audiolm_jax.errors import UserError, suggestion
from audiolm_jax.layers.weights import Weights


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["adamw", "adafactor"] = "adamw"
    factors: str = "constant * linear_warmup * cosine_to_tenth"
    base_learning_rate: PositiveFloat = 5e-4
    warmup_steps: NonNegativeInt = 10_000
    decay_factor: NonNegativeFloat = 0.5
    steps_per_decay: PositiveInt = 20_000
    steps_per_cycle: PositiveInt = 100_000
    beta1: NonNegativeFloat = 0.9
    beta2: NonNegativeFloat = 0.95
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: PositiveFloat | None = 1.0

    def __post_init__(self) -> None:
        learning_rate(self, train_steps=1)


def learning_rate(config: OptimizerConfig, train_steps: int) -> Callable[[Array], Array]:
    """The product of the named factors. All but the two that end at `train_steps` are t5x's."""
    warmup = config.warmup_steps

    def cosine(step: Array, period: int, repeat: bool) -> Array:
        progress = jnp.maximum(step - warmup, 0) / max(period, 1)
        return (1 + jnp.cos(jnp.pi * (progress % 1 if repeat else jnp.minimum(progress, 1)))) / 2

    def up_and_down(step: Array) -> Array:
        """As in t5x, this factor holds the base rate and the warm-up too."""
        share = jnp.minimum(step / max(warmup, 1), 1 - config.decay_factor * (step - warmup))
        return config.base_learning_rate * jnp.maximum(share, 0)

    known: dict[str, Callable[[Array], Array | float]] = {
        "constant": lambda step: config.base_learning_rate,
        "linear_warmup": lambda step: jnp.minimum(1, step / warmup) if warmup else 1.0,
        "linear_decay": up_and_down,
        "rsqrt_decay": lambda step: jnp.maximum(step, max(warmup, 1)) ** -0.5,
        "rsqrt_normalized_decay": lambda step: jnp.maximum(step / max(warmup, 1), 1) ** -0.5,
        "decay_every": lambda step: config.decay_factor ** (step // config.steps_per_decay),
        "cosine_decay": lambda step: cosine(step, config.steps_per_cycle, repeat=True),
        "cosine_to_tenth": lambda step: 0.1 + 0.9 * cosine(step, train_steps - warmup, repeat=False),
        "linear_to_zero": lambda step: jnp.clip((train_steps - step) / max(train_steps - warmup, 1), 0, 1),
    }
    names = [name.strip() for name in config.factors.split("*")]
    for name in names:
        if name not in known:
            raise UserError(f"There is no learning-rate factor {name!r}.{suggestion(name, known)}")
    return lambda step: jnp.prod(jnp.array([known[name](step) for name in names], jnp.float32))


def _matrices(weights: Weights) -> dict[str, bool]:
    """Norms and biases do not decay."""
    return {name: name.endswith("weight") for name in weights}


def _clipping(norm: float | None) -> optax.GradientTransformation:
    """A model's `adversary` has another loss, at another scale, so its gradient is clipped apart."""

    def clipped(grads: Any, _: Any) -> Weights:
        groups = [
            {n: x for n, x in grads.items() if n.startswith("adversary/") == side} for side in (False, True)
        ]
        clip = optax.clip_by_global_norm(norm) if norm else optax.identity()
        first, second = (cast(Weights, clip.update(group, optax.EmptyState())[0]) for group in groups)
        return first | second

    return optax.stateless(clipped)


def make_optimizer(config: OptimizerConfig, train_steps: int) -> optax.GradientTransformation:
    rate = learning_rate(config, train_steps)
    if config.name == "adafactor":  # as in t5x: with its own clipping, and no weight decay
        return optax.adafactor(rate)
    adamw = optax.adamw(rate, config.beta1, config.beta2, weight_decay=config.weight_decay, mask=_matrices)
    return optax.chain(_clipping(config.clip_norm), adamw)
