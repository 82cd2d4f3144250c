"""Deals a corpus out into shards, and tokenizes one: for the command, Beam and seqio alike."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from audiolm_jax import audio, runtime, timegrid
from audiolm_jax.data import segments
from audiolm_jax.data.corpus import Corpus
from audiolm_jax.data.recordings import Recording
from audiolm_jax.storage import records
from audiolm_jax.storage.records import Segment, SegmentList, Shard, StreamName
from audiolm_jax.tokenizers.interfaces import Codes, Tokenizer
from audiolm_jax.tokenizers.registry import DEFAULT_CODEC, DEFAULT_LEVELS, load_codec
from audiolm_jax.tokenizers.semantic import load_semantic

_SHARD_BYTES, _MOST_SHARDS = 2**22, 2048  # the first is about four minutes of FLAC
_CPU_GROUP_SECONDS, _ACCELERATOR_GROUP_SECONDS = 60, 1200  # audio held at once, to be batched by length


@dataclasses.dataclass(frozen=True)
class StreamEncoder:
    tokenizer: Tokenizer
    levels: int
    size: int
    vectors: np.ndarray | None
    encode: Callable[[Sequence[audio.Wave]], list[Codes]]  # at least its levels. Streams may share one
    of_codec: bool = False

    @property
    def manifest(self) -> records.StreamManifest:
        stream = records.Stream(
            self.tokenizer.exact_frame_rate, self.levels, self.size, self.tokenizer.fingerprint, self.of_codec
        )
        return records.StreamManifest(stream, self.tokenizer.name)


Encoders = Mapping[StreamName, StreamEncoder]


@dataclasses.dataclass(frozen=True)
class Tokenizers:
    """By name, so that each device and each worker can load its own."""

    semantic: str | None  # None takes the codec's first level
    codec: str = DEFAULT_CODEC
    levels: int = DEFAULT_LEVELS

    def load(self) -> Encoders:
        codec = load_codec(self.codec)
        codec.check_levels(self.levels)
        acoustic = StreamEncoder(
            codec,
            levels=self.levels,
            size=codec.codebook_size,
            vectors=codec.code_vectors(self.levels),
            encode=lambda waves: codec.encode_batch(waves, self.levels),
        )
        if self.semantic is None:
            codec.require_semantic()
            semantic = dataclasses.replace(acoustic, levels=1, vectors=codec.code_vectors(1), of_codec=True)
        else:
            own = load_semantic(self.semantic)
            semantic = StreamEncoder(
                own,
                levels=1,
                size=own.clusters,
                vectors=own.kmeans.centroids[None],
                encode=lambda waves: [tokens[:, None] for tokens in own.encode_batch(waves)],
            )
        return {"semantic": semantic, "acoustic": acoustic}


def grid_rate_of(encoders: Encoders) -> Fraction:
    return timegrid.shared_rate(*(encoder.tokenizer.exact_frame_rate for encoder in encoders.values()))


def plan(corpus: Corpus) -> dict[Shard, list[Recording]]:
    """By the recordings' sizes, which a listing gives without opening any."""
    target = max(_SHARD_BYTES, sum(r.size for split in corpus.splits.values() for r in split) // _MOST_SHARDS)
    planned: dict[Shard, list[Recording]] = {}
    for split, recordings in corpus.splits.items():
        groups: list[list[Recording]] = []
        size = target
        for recording in recordings:
            if size >= target:
                groups.append([])
                size = 0
            groups[-1].append(recording)
            size += recording.size
        planned |= {Shard(split, index, len(groups)): group for index, group in enumerate(groups)}
    return planned


def _groups(
    recordings: Sequence[Recording], grid_rate: Fraction, skipped: dict[str, str]
) -> Iterator[list[tuple[Segment, segments.Piece]]]:
    """Pieces in groups of bounded length. A file that fails to decode is noted in `skipped`."""
    limit = (_CPU_GROUP_SECONDS if runtime.on_cpu() else _ACCELERATOR_GROUP_SECONDS) * grid_rate
    group, steps = [], 0
    for recording in recordings:
        source, contents = recording.source, recording.read()
        try:
            for piece in segments.pieces(contents, grid_rate):
                name = f"{source}@{piece.offset}"
                segment = Segment(
                    name, source, piece.offset, piece.steps, contents.speaker, contents.transcript
                )
                group.append((segment, piece))
                steps += piece.steps
                if steps >= limit:
                    yield group
                    group, steps = [], 0
        except audio.UnreadableAudio as error:
            skipped[source] = error.reason
    yield group


def tokenize_shard(
    recordings: Sequence[Recording],
    encoders: Encoders,
    grid_rate: Fraction,
    advance: Callable[[float], object] = lambda seconds: None,
) -> tuple[SegmentList, dict[StreamName, list[Codes]]]:
    """The segments of some recordings, and their tokens in each stream. `advance` hears the seconds done."""
    skipped: dict[str, str] = {}
    found: list[Segment] = []
    tokens: dict[StreamName, list[Codes]] = {name: [] for name in encoders}
    for group in _groups(recordings, grid_rate, skipped):
        found += [segment for segment, _ in group]
        rates = {encoder.encode: encoder.tokenizer.sample_rate for encoder in encoders.values()}
        made = {encode: encode([piece.at(rate) for _, piece in group]) for encode, rate in rates.items()}
        for name, encoder in encoders.items():
            tokens[name] += [codes[:, : encoder.levels] for codes in made[encoder.encode]]
        advance(float(sum(piece.steps for _, piece in group) / grid_rate))
    divided = {segment.source for segment in found if segment.offset}  # no piece has the whole transcript
    kept = [index for index, segment in enumerate(found) if segment.source not in skipped]
    listed = [
        dataclasses.replace(found[i], transcript=None) if found[i].source in divided else found[i]
        for i in kept
    ]
    return SegmentList(listed, skipped), {name: [codes[i] for i in kept] for name, codes in tokens.items()}
