"""Tokenized audio: its layout on disk, and random access to it with no TensorFlow or TFDS."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Annotated, ClassVar, Literal, NamedTuple

import google_crc32c
import numpy as np
from jaxtyping import Float, Int
from pydantic import BeforeValidator, Field

from audiolm_jax import files, limits, timegrid
from audiolm_jax.errors import UserError
from audiolm_jax.paths import AnyPath, Location, location
from audiolm_jax.storage import documents, riegeli, tensors

StreamName = Literal["semantic", "acoustic"]
Split = Literal["train", "validation"]
SPLITS: tuple[Split, ...] = ("train", "validation")

MANIFEST, INDEX, SKIPPED = "records.json", "index.safetensors", "skipped.txt"
STREAM_MANIFEST, VECTORS, PLACES = "stream.json", "vectors.safetensors", "places"


def _rate(stored: object) -> Fraction:
    """Fraction itself would spend hours on 1e999999999."""
    if not re.fullmatch(r"\d{1,9}(/[1-9]\d{0,8})?", str(stored)):
        raise ValueError("a rate is a whole number, or one over another")
    limits.require_within("The rate", float(rate := Fraction(str(stored))), limits.FRAME_RATES, "")
    return rate


Rate = Annotated[Fraction, BeforeValidator(_rate)]


@dataclasses.dataclass(frozen=True)
class RecordsManifest:
    FORMAT: ClassVar[str] = "records"
    VERSION: ClassVar[int] = 1

    grid_rate: Rate  # segments start and end on this grid
    shards: dict[Split, int]
    corpus: str  # a fingerprint of the files' names and sizes


@dataclasses.dataclass(frozen=True)
class Stream:
    """The tokens of one tokenizer."""

    frame_rate: Rate
    levels: Annotated[int, Field(ge=1, le=limits.LEVELS)]
    size: Annotated[int, Field(ge=1, le=limits.CODES)]  # codes a level
    fingerprint: str
    of_codec: bool = False  # semantic tokens that are the codec's own first level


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
class PlaceList:
    """Where each segment's tokens lie in one shard of one stream. It is written after that shard."""

    FORMAT: ClassVar[str] = "token-places"
    VERSION: ClassVar[int] = 1

    offsets: list[int]  # bytes, not counting Riegeli's block headers
    checksums: list[int]  # CRC-32C
    file_size: int


@dataclasses.dataclass(frozen=True)
class Shard:
    split: Split
    index: int
    count: int

    @property
    def list_name(self) -> str:
        return f"{self.split}-{self.index:05d}.json"

    def segments_path(self, root: Location) -> Location:
        return root / "segments" / self.list_name

    def places_path(self, root: Location, name: StreamName) -> Location:
        return root / name / PLACES / self.list_name

    def tokens_path(self, root: Location, name: StreamName) -> Location:
        return (
            dataset_folder(root, name)
            / f"{name}-{self.split}.array_record-{self.index:05d}-of-{self.count:05d}"
        )


def dataset_folder(root: Location, name: StreamName) -> Location:
    """What `tfds.builder_from_directory` opens."""
    return root / name / "1.0.0"


def shards_of(manifest: RecordsManifest, split: Split) -> list[Shard]:
    count = manifest.shards[split]
    return [Shard(split, index, count) for index in range(count)]


class Place(NamedTuple):
    """Where one segment's tokens lie."""

    span: files.Span
    checksum: int
    levels: int


def read_tokens(places: Sequence[Place]) -> Iterator[Int[np.ndarray, "frames levels"]]:
    """One read each. ArrayRecord's own reader takes several to open a shard, and there are thousands."""
    for place, raw in zip(places, files.read_spans([place.span for place in places]), strict=True):
        content = riegeli.without_block_headers(raw, place.span.start)
        if google_crc32c.value(content) != place.checksum:
            raise UserError(
                f"The shard {place.span.path} is missing or damaged. Remove it and run tokenize again."
            )
        yield np.frombuffer(content, "<u2").reshape(-1, place.levels)


class _Table(NamedTuple):
    """A row for each segment of one stream and split."""

    paths: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    checksums: np.ndarray


class Records:
    def __init__(self, root: AnyPath) -> None:
        self.root = location(root)
        self.manifest = documents.read(self.root / MANIFEST, RecordsManifest)
        self._index = self._read_index(self.root)
        self._streams: dict[StreamName, StreamManifest] = {}
        self._tables: dict[tuple[StreamName, Split], _Table] = {}

    def _read_index(self, folder: Location) -> dict[str, np.ndarray]:
        if not (folder / INDEX).exists():
            raise UserError(
                f"The records in {self.root} are unfinished. Run the same tokenize command again."
            )
        return tensors.read(folder / INDEX)

    def stream_manifest(self, name: StreamName) -> StreamManifest:
        if name not in self._streams:
            index = self._read_index(self.root / name)
            manifest = documents.read(self.root / name / STREAM_MANIFEST, StreamManifest)
            stream = manifest.stream
            step_bytes = 2 * stream.levels * timegrid.convert(1, self.manifest.grid_rate, stream.frame_rate)
            for split in SPLITS:
                paths = [str(shard.tokens_path(self.root, name)) for shard in shards_of(self.manifest, split)]
                counts, offsets = np.diff(self._index[f"{split}/shard_starts"]), index[f"{split}/offsets"]
                self._tables[name, split] = _Table(
                    np.repeat(np.array(paths, object), counts),
                    offsets,
                    offsets + step_bytes * self.lengths(split).astype(np.int64),
                    index[f"{split}/checksums"],
                )
            self._streams[name] = manifest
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

    def place(self, name: StreamName, split: Split, segment: int) -> Place:
        levels, table = self.stream(name).levels, self._tables[name, split]
        span = riegeli.span(table.paths[segment], int(table.starts[segment]), int(table.stops[segment]))
        return Place(span, int(table.checksums[segment]), levels)

    def tokens(self, name: StreamName, split: Split, segment: int) -> Int[np.ndarray, "frames levels"]:
        return next(read_tokens([self.place(name, split, segment)]))
