"""A seqio Task that reads audio and yields its tokens."""

from collections.abc import Iterator, Sequence

import numpy as np
import seqio
import tensorflow as tf

from audiolm_jax.data import shards, tensorflow_setup
from audiolm_jax.data.corpus import scan
from audiolm_jax.paths import AnyPath, location
from audiolm_jax.storage.records import Split
from audiolm_jax.tokenizers.registry import DEFAULT_CODEC, DEFAULT_LEVELS


def register_audio_task(
    name: str,
    audio: AnyPath,
    semantic: AnyPath,
    codec: AnyPath = DEFAULT_CODEC,
    levels: int = DEFAULT_LEVELS,
    subsets: Sequence[str] = (),
) -> seqio.Task:
    """Each example is a segment: its `id`, and its `semantic` and `acoustic` codes as [frames, levels]."""
    tensorflow_setup.keep_off_accelerators()
    planned = shards.plan(scan(location(audio), subsets))
    encoders = shards.Tokenizers(str(semantic), str(codec), levels).load()
    signature: dict[str, object] = {
        "id": tf.TensorSpec((), tf.string),
        **{
            str(stream): tf.TensorSpec((None, encoder.levels), tf.int32)
            for stream, encoder in encoders.items()
        },
    }

    def dataset(split: Split, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
        groups = [group for shard, group in planned.items() if shard.split == split]

        def examples() -> Iterator[dict[str, object]]:
            order = (
                np.random.default_rng(seed).permutation(len(groups)) if shuffle_files else range(len(groups))
            )
            for index in order:
                listed, tokens = shards.tokenize_shard(groups[index], encoders, shards.grid_rate_of(encoders))
                for at, segment in enumerate(listed.segments):
                    yield {"id": segment.id, **{str(stream): codes[at] for stream, codes in tokens.items()}}

        return tf.data.Dataset.from_generator(examples, output_signature=signature)

    return seqio.TaskRegistry.add(
        name,
        source=seqio.FunctionDataSource(dataset, splits=sorted({shard.split for shard in planned})),
        output_features={
            stream: seqio.Feature(seqio.PassThroughVocabulary(encoder.size), add_eos=False, rank=2)
            for stream, encoder in encoders.items()
        },
    )
