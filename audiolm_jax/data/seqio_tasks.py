"""The tasks as seqio sees them: the same functions, behind `tf.data`."""

from collections.abc import Mapping

import numpy as np
import seqio
import tensorflow as tf

from audiolm_jax.data import tensorflow_setup
from audiolm_jax.data.tasks import Task, TaskConfig
from audiolm_jax.models.layout import AUTOREGRESSIVE, END, LayoutName
from audiolm_jax.paths import AnyPath
from audiolm_jax.storage.records import SPLITS, Records, Split


def _register(name: str, task: Task) -> seqio.Task:
    shapes = task.tokens.shapes

    def dataset(split: Split, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
        """An epoch is the crops that cover the split once or, shuffled, as many random ones."""

        def example(number: np.ndarray) -> list[np.ndarray]:
            indices = [abs(int(number))]
            (made,) = task.draws(split, 0, indices) if shuffle_files else task.tiles_at(split, indices)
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
    records_dir: AnyPath | Mapping[AnyPath, float],
    layout: LayoutName = "paper",
    coarse_levels: int = 4,
    prefix: str = "",
    given_levels: int = 0,
    levels: int | None = None,
) -> dict[str, dict[str, int]]:
    """Registers `semantic`, `coarse`, `fine` and `soundstorm` after `prefix`, and returns their lengths.

    `given_levels` and `levels` are SoundStorm's. Where `coarse_levels` are all there are, there is no `fine`.
    With several folders, their weights say which share of the shuffled examples each gives.
    """
    tensorflow_setup.keep_off_accelerators()
    weights = records_dir if isinstance(records_dir, Mapping) else {records_dir: 1.0}
    records, lengths = {Records(root): weight for root, weight in weights.items()}, {}
    configs = [TaskConfig(stage, layout, coarse_levels) for stage in AUTOREGRESSIVE]
    if next(iter(records)).stream("acoustic").levels == coarse_levels:
        configs.pop()
    for config in (*configs, TaskConfig("soundstorm", given_levels=given_levels, levels=levels)):
        task, name = Task(records, config), prefix + config.stage
        _register(name, task)
        lengths[name] = {feature: shape[0] for feature, shape in task.tokens.shapes.items()}
    return lengths
