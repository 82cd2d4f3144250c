"""Batches for the trainer. Each is a function of the seed and its step, so a resumed run repeats none."""

import contextlib
from collections.abc import Iterator

import grain

from audiolm_jax.data.tasks import Task
from audiolm_jax.models.layout import Example


def training_batch(task: Task, batch_size: int, seed: int, step: int) -> Example:
    indices = range(step * batch_size, (step + 1) * batch_size)
    return task.tokens.batch([task.draw("train", seed, index) for index in indices], batch_size)


def training_batches(task: Task, batch_size: int, seed: int, steps: range) -> Iterator[Example]:
    """Made ahead of time, in the background."""
    batches = grain.MapDataset.range(steps.start, steps.stop).map(
        lambda step: training_batch(task, batch_size, seed, step)
    )
    prefetched = iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)))
    with contextlib.closing(prefetched):
        yield from prefetched


def fixed_batches(task: Task, examples: list[Example], batch_size: int) -> list[Example]:
    """Each example once. The last batch is filled with empty examples, which weigh nothing."""
    starts = range(0, len(examples), batch_size)
    return [task.tokens.batch(examples[start : start + batch_size], batch_size) for start in starts]
