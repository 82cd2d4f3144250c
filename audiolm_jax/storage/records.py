"""Tokenized audio: its layout on disk, and random access to it with no TensorFlow or TFDS."""

import dataclasses
import functools
import threading
from fractions import Fraction
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader
from jaxtyping import Float, Int

from audiolm_jax import timegrid
from audiolm_jax.errors import UserError
from audiolm_jax.storage import documents, tensors

StreamName = Literal["semantic", "acoustic"]
Split = Literal["train", "validation"]
SPLITS: tuple[Split, ...] = ("train", "validation")

MANIFEST, INDEX = "records.json", "index.safetensors"
STREAM_MANIFEST, VECTORS = "stream.json", "vectors.safetensors"
_OPEN_SHARDS = 128


@dataclasses.dataclass(frozen=True)
class RecordsManifest:
    FORMAT: ClassVar[str] = "records"
    VERSION: ClassVar[int] = 1

    grid_rate: Fraction  # segments start and end on this grid
    shards: dict[Split, int]
    corpus: str  # a fingerprint of the files' names and sizes


@dataclasses.dataclass(frozen=True)
class Stream:
    """The tokens of one tokenizer."""

    frame_rate: Fraction
    levels: int
    size: int  # codes a level
    fingerprint: str


@dataclasses.dataclass(frozen=True)
class StreamManifest:
    FORMAT: ClassVar[str] = "token-stream"
    VERSION: ClassVar[int] = 1

    stream: Stream
    tokenizer: str  # the hub name or folder where export can find it


@dataclasses.dataclass(frozen=True)
class Segment:
    id: str
    source: str  # relative to the corpus
    offset: int  # steps of the grid
    length: int
    speaker: str | None
    transcript: str | None


@dataclasses.dataclass(frozen=True)
class SegmentList:
    """One shard's segments, in the order of its records."""

    FORMAT: ClassVar[str] = "segments"
    VERSION: ClassVar[int] = 1

    segments: list[Segment]
    skipped: dict[str, str]  # file: reason


@dataclasses.dataclass(frozen=True)
class Shard:
    split: Split
    index: int
    count: int

    def segments_path(self, root: Path) -> Path:
        return root / "segments" / f"{self.split}-{self.index:05d}.json"

    def tokens_path(self, root: Path, name: StreamName) -> Path:
        return (
            dataset_folder(root, name)
            / f"{name}-{self.split}.array_record-{self.index:05d}-of-{self.count:05d}"
        )


def dataset_folder(root: Path, name: StreamName) -> Path:
    """What `tfds.builder_from_directory` opens."""
    return root / name / "1.0.0"


def shards_of(manifest: RecordsManifest, split: Split) -> list[Shard]:
    count = manifest.shards[split]
    return [Shard(split, index, count) for index in range(count)]


class Records:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.manifest = documents.read(self.root / MANIFEST, RecordsManifest)
        self._require(self.root / INDEX)
        self._index = tensors.read(self.root / INDEX)
        self._reader = functools.lru_cache(_OPEN_SHARDS)(self._open)
        self._streams: dict[StreamName, StreamManifest] = {}

    def _require(self, path: Path) -> None:
        if not path.exists():
            raise UserError(
                f"The records in {self.root} are unfinished. Run the same tokenize command again."
            )

    def stream_manifest(self, name: StreamName) -> StreamManifest:
        if name not in self._streams:
            self._require(dataset_folder(self.root, name) / "dataset_info.json")
            self._streams[name] = documents.read(self.root / name / STREAM_MANIFEST, StreamManifest)
        return self._streams[name]

    def stream(self, name: StreamName) -> Stream:
        return self.stream_manifest(name).stream

    def vectors(self, name: StreamName) -> Float[np.ndarray, "levels codes depth"] | None:
        """The tokenizer's own vector for each token, if it has such."""
        path = self.root / name / VECTORS
        return tensors.read(path)["vectors"] if path.exists() else None

    def lengths(self, split: Split) -> Int[np.ndarray, "segments"]:
        """In steps of the grid."""
        return self._index[f"{split}/lengths"]

    def segments(self, split: Split) -> list[Segment]:
        paths = (shard.segments_path(self.root) for shard in shards_of(self.manifest, split))
        return [segment for path in paths for segment in documents.read(path, SegmentList).segments]

    def _open(self, name: StreamName, split: Split, shard: int) -> tuple[ArrayRecordReader, threading.Lock]:
        path = Shard(split, shard, self.manifest.shards[split]).tokens_path(self.root, name)
        reader = ArrayRecordReader(str(path), "readahead_buffer_size:0,max_parallelism:0")
        if not reader.ok():
            raise UserError(f"The shard {path} is missing or damaged. Remove it and run tokenize again.")
        return reader, threading.Lock()

    def tokens(self, name: StreamName, split: Split, segment: int) -> Int[np.ndarray, "frames levels"]:
        stream, starts = self.stream(name), self._index[f"{split}/shard_starts"]
        shard = int(np.searchsorted(starts, segment, side="right")) - 1
        reader, lock = self._reader(name, split, shard)
        with lock:
            (record,) = reader.read([int(segment - starts[shard])])
        frames = timegrid.convert(
            int(self.lengths(split)[segment]), self.manifest.grid_rate, stream.frame_rate
        )
        # The writer puts the tokens' bytes last in each tf.Example, so nothing needs parsing.
        return np.frombuffer(record[-2 * frames * stream.levels :], "<u2").reshape(frames, stream.levels)
