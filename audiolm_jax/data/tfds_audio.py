"""The recordings of a prepared TFDS data set: one for each example."""

import dataclasses
import functools
import io
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from audiolm_jax import audio
from audiolm_jax.data import tensorflow_setup
from audiolm_jax.data.recordings import Contents, Recording, role_of
from audiolm_jax.errors import UserError

_SPEAKER, _TRANSCRIPT = ("speaker_id", "speaker", "client_id"), ("text", "transcript", "sentence")


class _DataSet(threading.local):
    """TFRecord files cannot seek, so each thread keeps its place. Shards are read in order."""

    def __init__(self, folder: str) -> None:
        tensorflow_setup.keep_off_accelerators()
        self.builder = tfds.builder_from_directory(folder)
        sounds = {
            name: f for name, f in self.builder.info.features.items() if isinstance(f, tfds.features.Audio)
        }
        if len(sounds) != 1:
            raise UserError(f"The data set in {folder} has {len(sounds)} Audio features, and must have one.")
        ((self.name, self.feature),) = sounds.items()
        self.encoded = self.feature.get_serialized_info().np_dtype in (np.object_, np.str_)  # lazy_decode
        if not self.encoded and not self.feature.sample_rate:
            raise UserError(f"The Audio feature of the data set in {folder} states no sample rate.")
        self._place = ("", -1)
        self._example: dict[str, Any] = {}

    def _from(self, split: str, index: int) -> Iterator[dict[str, Any]]:
        decoders = {self.name: tfds.decode.SkipDecoding()} if self.encoded else None
        if self.builder.info.file_format in tfds.core.FileFormat.with_random_access():
            source = self.builder.as_data_source(split, decoders=decoders)
            return map(source.__getitem__, range(index, len(source)))
        config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False, skip_prefetch=True)
        return self.builder.as_dataset(
            f"{split}[{index}:]", decoders=decoders, read_config=config
        ).as_numpy_iterator()

    def example(self, split: str, index: int) -> dict[str, Any]:
        if self._place not in ((split, index), (split, index - 1)):
            self._rest = self._from(split, index)
        if self._place != (split, index):
            self._place, self._example = (split, index), next(self._rest)
        return self._example


_data_set = functools.cache(_DataSet)


def _text(example: dict[str, Any], names: tuple[str, ...]) -> str | None:
    value = next((example[name] for name in names if name in example), None)
    return (
        value.decode(errors="replace") if isinstance(value, bytes) else None if value is None else str(value)
    )


@dataclasses.dataclass(frozen=True)
class _Example(Recording):
    folder: str
    index: int

    def seconds(self) -> float:
        return float(sum(block.seconds for block in self.read().blocks))

    def _decoded(self, samples: np.ndarray, sample_rate: int) -> Iterator[audio.Clip]:
        if samples.dtype.kind != "f":
            # TFDS stores 16-bit samples as int64 unless it is told otherwise, and notes no scale.
            samples = samples / (2**31 if samples.dtype == np.int32 else 2**15)
            if np.abs(samples).max(initial=0) > 1:
                raise audio.UnreadableAudio(self.source, "its samples have more than 16 bits, and no scale")
        if not samples.size or not np.isfinite(samples).all():
            raise audio.UnreadableAudio(self.source, "it holds no samples, or some that are not finite")
        yield audio.Clip(samples.reshape(len(samples), -1).mean(1, dtype=np.float32), sample_rate)

    def read(self) -> Contents:
        data_set = _data_set(self.folder)
        example = data_set.example(str(self.subset), self.index)
        sound = example[data_set.name]
        blocks = (
            audio.stream_audio(io.BytesIO(sound))
            if data_set.encoded
            else self._decoded(np.asarray(sound), data_set.feature.sample_rate)
        )
        return Contents(blocks, _text(example, _SPEAKER), _text(example, _TRANSCRIPT))


def recordings(folder: str) -> list[Recording]:
    return [
        _Example(f"{name}/{at}", split.num_bytes // split.num_examples, None, name, role_of(name), folder, at)
        for name, split in sorted(_data_set(folder).builder.info.splits.items())
        for at in range(split.num_examples)
    ]
