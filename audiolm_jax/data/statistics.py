"""What a task's tokens look like without a model."""

import numpy as np
from jaxtyping import Float

from audiolm_jax.data.tasks import Task
from audiolm_jax.models.layout import END, Example, TokenLayout, runs

_TRAINING_CROPS = 4096
_SEGMENTS = 256


def _counts(tokens: TokenLayout, examples: list[Example]) -> np.ndarray:
    """[levels, codes + 1]: the last column counts the end, which belongs to the first level."""
    target = tokens.target
    by_id = np.bincount(np.concatenate([example["targets"] for example in examples]), minlength=target.end_id)
    ends = np.where(np.arange(target.levels) == 0, by_id[END], 0)
    return np.column_stack([by_id[target.first_id :].reshape(target.levels, -1), ends])


def unigram(task: Task) -> Float[np.ndarray, "levels classes"]:
    """Each level's frequencies in training, with one added to every code's count. The end comes last."""
    seen = _counts(task.tokens, task.tiles("train", _TRAINING_CROPS))
    seen[:, :-1] += 1
    return seen / seen.sum(1, keepdims=True)


def unigram_loss(task: Task, odds: Float[np.ndarray, "levels classes"], held_out: list[Example]) -> float:
    """Nats a held-out token."""
    met = _counts(task.tokens, held_out)
    return float(-(met[met > 0] * np.log(odds[met > 0])).sum() / met.sum())


def mean_duration(task: Task) -> float:
    """Frames a semantic unit in the training data."""
    count = len(task.records.lengths("train"))
    segments = (
        task.records.tokens("semantic", "train", at) for at in range(0, count, -(-count // _SEGMENTS))
    )
    return float(np.concatenate([runs(tokens)[1] for tokens in segments]).mean())
