"""The tasks as seqio sees them: the same functions, behind `tf.data`."""

from pathlib import Path

import numpy as np
import seqio
import tensorflow as tf

from audiolm_jax.data.tasks import Task
from audiolm_jax.models.layout import END, STAGES, LayoutName
from audiolm_jax.storage.records import SPLITS, Records, Split


def _register(name: str, task: Task) -> seqio.Task:
    shapes = task.tokens.shapes

    def dataset(split: Split, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
        """An epoch is the crops that cover the split once or, shuffled, as many random ones."""

        def example(number: np.ndarray) -> list[np.ndarray]:
            made = task.draw(split, 0, abs(int(number))) if shuffle_files else task.tile(split, int(number))
            return [made[feature] for feature in shapes]

        def features(number: tf.Tensor) -> dict[str, tf.Tensor]:
            values = tf.numpy_function(example, [number], [tf.int32] * len(shapes), stateful=False)
            pairs = zip(shapes.items(), values, strict=True)
            return {feature: tf.ensure_shape(x, (None, *shape[1:])) for (feature, shape), x in pairs}

        count = task.tile_count(split)
        random = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).take(count)
        return (random if shuffle_files else tf.data.Dataset.range(count)).map(features)

    vocabulary = seqio.PassThroughVocabulary(task.tokens.target.end_id, eos_id=END)
    return seqio.TaskRegistry.add(
        name,
        # With no number of examples declared: seqio would cache a small source, and so freeze its crops.
        source=seqio.FunctionDataSource(
            dataset, splits=[split for split in SPLITS if task.tile_count(split)]
        ),
        output_features={
            feature: seqio.Feature(vocabulary, add_eos=False, rank=len(shape))
            for feature, shape in shapes.items()
        },
        shuffle_buffer_size=1,  # the crops are random already
    )


def register_tasks(
    records_dir: str | Path, layout: LayoutName = "paper", coarse_levels: int = 4, prefix: str = ""
) -> dict[str, dict[str, int]]:
    """Registers `semantic`, `coarse` and `fine`, each after `prefix`. Returns their feature lengths."""
    for kind in ("GPU", "TPU"):  # TensorFlow would take the memory that JAX needs
        tf.config.set_visible_devices([], kind)
    records, lengths = Records(records_dir), {}
    for stage in STAGES:
        task = Task(records, stage, layout, coarse_levels)
        _register(prefix + stage, task)
        lengths[prefix + stage] = {feature: shape[0] for feature, shape in task.tokens.shapes.items()}
    return lengths
