"""The paper-size coarse stage, through the steps that `train` and `generate` run."""

import functools
from fractions import Fraction
from typing import cast

import jax
import numpy as np
from flax import nnx

from audiolm_jax.generation.decoding import Decoder, Window
from audiolm_jax.generation.sampling import Settings
from audiolm_jax.layers.transformer import TransformerConfig
from audiolm_jax.models.layout import Example, TokenLayout
from audiolm_jax.models.stage import Stage, StageSpec
from audiolm_jax.runtime import ComputeType
from audiolm_jax.storage.records import Stream
from audiolm_jax.training.config import TrainerConfig
from audiolm_jax.training.steps import make_steps
from benchmarks import measure
from benchmarks.measure import CODES, FRAMES, LEVELS, UNITS

_TOKENS = TokenLayout(
    "coarse", "paper", Stream(Fraction(25), 1, CODES, ""), Stream(Fraction(50), 12, CODES, ""), LEVELS, FRAMES
)


def _spec(dtype: str) -> StageSpec:
    network = TransformerConfig(measure.LAYERS, measure.WIDTH, measure.HEADS, 4 * measure.WIDTH, remat=True)
    return StageSpec(_TOKENS, network, cast(ComputeType, dtype), z_loss=1e-4)


def _example() -> Example:
    codes = np.random.default_rng(0).integers(CODES, size=(FRAMES, LEVELS))
    return _TOKENS.example({"semantic": np.arange(UNITS)[:, None], "acoustic": codes}, 0, FRAMES)


def train(dtype: str) -> float:
    steps = make_steps(functools.partial(Stage, _spec(dtype)), TrainerConfig(100, batch_size=1))
    key, batch = jax.random.key(0), _TOKENS.batch([_example()], 1)
    state = steps.initial(key, {})

    def step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(steps.train(state, batch, key, 1))

    return min(measure.seconds(step) for _ in range(3))  # the first also compiles


def decode(dtype: str) -> float:
    """A token's time, with sampling and without the prefill: a long call less a short one."""
    decoder, example = Decoder(jax.jit(lambda: Stage(_spec(dtype), nnx.Rngs(0)))()), _example()
    example["targets"] = example["targets"][: measure.KNOWN_FRAMES * LEVELS]

    def call(frames: int) -> float:
        arguments = [Window(example, frames)], np.zeros((1, 2), np.uint32), Settings(0.8, 0, 1.0)
        return min(measure.seconds(lambda: decoder(*arguments)) for _ in range(2))

    call(1)
    return (call(51) - call(1)) / (50 * LEVELS)


if __name__ == "__main__":
    measure.serve({"train": train, "decode": decode})
