"""What a task's tokens look like without a model."""

import numpy as np
from jaxtyping import Float

from audiolm_jax.data.tasks import Task
from audiolm_jax.models.layout import END, Example, TokenLayout, runs
from audiolm_jax.storage.records import read_tokens

SAMPLE = 4096  # training examples that are enough to count
NEXT_TO_NOTHING = 1  # percent of a unigram model's loss that a stage saves
_SEGMENTS = 256


def _counts(tokens: TokenLayout, examples: list[Example]) -> np.ndarray:
    """[levels, codes + 1]: the last column counts the end, which belongs to the first level."""
    target = tokens.target
    by_id = np.bincount(np.concatenate([example["targets"] for example in examples]), minlength=target.end_id)
    ends = np.where(np.arange(target.levels) == 0, by_id[END], 0)
    return np.column_stack([by_id[target.first_id :].reshape(target.levels, -1), ends])


def unigram(tokens: TokenLayout, examples: list[Example]) -> Float[np.ndarray, "levels classes"]:
    """Each level's frequencies, with one added to every count. The end, if there is one, comes last."""
    seen = _counts(tokens, examples)
    seen[:, :-1] += 1
    seen[0, -1] += tokens.has_end
    return seen / seen.sum(1, keepdims=True)


def unigram_losses(
    tokens: TokenLayout, odds: Float[np.ndarray, "levels classes"], held_out: list[Example]
) -> dict[str, float]:
    """Nats a held-out token, over all levels and for each of the codec's."""
    met, target = _counts(tokens, held_out), tokens.target
    nats = -(met * np.log(np.where(met > 0, odds, 1))).sum(1)
    losses = {"unigram_loss": float(nats.sum() / met.sum())}
    if target.stream == "acoustic":
        each = enumerate(nats / met.sum(1), start=target.first_level)
        losses |= {f"unigram_loss_level_{level}": float(loss) for level, loss in each}
    return losses


def mean_duration(task: Task) -> float:
    """Frames a semantic unit in the training data."""
    mean = 0.0
    for records, share in task.shares.items():
        count = len(records.lengths("train"))
        places = [records.place("semantic", "train", at) for at in range(0, count, -(-count // _SEGMENTS))]
        mean += share * np.concatenate([runs(tokens)[1] for tokens in read_tokens(places)]).mean()
    return float(mean)
