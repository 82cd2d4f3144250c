"""Turns a corpus into records, shard by shard. A rerun makes only what is missing."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from tqdm import tqdm

from audiolm_jax import atomic, audio, runtime, timegrid
from audiolm_jax.data import segments
from audiolm_jax.data.corpus import Corpus, Recording, transcript
from audiolm_jax.errors import UserError
from audiolm_jax.storage import documents, record_writer, records, tensors
from audiolm_jax.storage.records import Segment, SegmentList, Shard, StreamName
from audiolm_jax.tokenizers.interfaces import Codec, Codes, Tokenizer
from audiolm_jax.tokenizers.semantic import SemanticTokenizer

log = logging.getLogger(__name__)

_SHARD_SECONDS, _MOST_SHARDS = 300, 2048
_CPU_GROUP_SECONDS, _ACCELERATOR_GROUP_SECONDS = 60, 1200  # audio held at once, to be batched by length


@dataclasses.dataclass(frozen=True)
class StreamEncoder:
    tokenizer: Tokenizer
    levels: int
    size: int
    vectors: np.ndarray | None
    encode: Callable[[Sequence[audio.Wave]], list[Codes]]

    @property
    def manifest(self) -> records.StreamManifest:
        stream = records.Stream(
            self.tokenizer.exact_frame_rate, self.levels, self.size, self.tokenizer.fingerprint
        )
        return records.StreamManifest(stream, self.tokenizer.name)


def stream_encoders(
    semantic: SemanticTokenizer, codec: Codec, levels: int
) -> dict[StreamName, StreamEncoder]:
    codec.check_levels(levels)
    return {
        "semantic": StreamEncoder(
            semantic,
            levels=1,
            size=semantic.clusters,
            vectors=semantic.kmeans.centroids[None],
            encode=lambda waves: [tokens[:, None] for tokens in semantic.encode_batch(waves)],
        ),
        "acoustic": StreamEncoder(
            codec,
            levels=levels,
            size=codec.codebook_size,
            vectors=codec.code_vectors(levels),
            encode=lambda waves: codec.encode_batch(waves, levels),
        ),
    }


def _plan_shards(corpus: Corpus) -> dict[Shard, list[Recording]]:
    target = max(_SHARD_SECONDS, corpus.seconds / _MOST_SHARDS)
    plan: dict[Shard, list[Recording]] = {}
    for split, recordings in corpus.splits.items():
        groups: list[list[Recording]] = []
        seconds = target
        for recording in recordings:
            if seconds >= target:
                groups.append([])
                seconds = 0
            groups[-1].append(recording)
            seconds += recording.seconds
        plan |= {Shard(split, index, len(groups)): group for index, group in enumerate(groups)}
    return plan


def _groups(
    recordings: Sequence[Recording], grid_rate: Fraction, skipped: dict[str, str]
) -> Iterator[list[tuple[Recording, segments.Piece]]]:
    """Pieces in groups of bounded length. A file that fails to decode is noted in `skipped`."""
    limit = (_CPU_GROUP_SECONDS if runtime.on_cpu() else _ACCELERATOR_GROUP_SECONDS) * grid_rate
    group, steps = [], 0
    for recording in recordings:
        try:
            for piece in segments.cut(recording.path, grid_rate):
                group.append((recording, piece))
                steps += piece.steps
                if steps >= limit:
                    yield group
                    group, steps = [], 0
        except audio.UnreadableAudio as error:
            skipped[recording.source] = error.reason
    yield group


def tokenize_shard(
    recordings: Sequence[Recording],
    encoders: Mapping[StreamName, StreamEncoder],
    grid_rate: Fraction,
    advance: Callable[[float], object],
) -> tuple[SegmentList, dict[StreamName, list[Codes]]]:
    """The segments of some files, and their tokens in each stream. `advance` hears the seconds done."""
    skipped: dict[str, str] = {}
    cuts: list[tuple[Recording, int, int]] = []
    tokens: dict[StreamName, list[Codes]] = {name: [] for name in encoders}
    for group in _groups(recordings, grid_rate, skipped):
        cuts += [(recording, piece.offset, piece.steps) for recording, piece in group]
        for name, encoder in encoders.items():
            tokens[name] += encoder.encode([piece.at(encoder.tokenizer.sample_rate) for _, piece in group])
        advance(float(sum(piece.steps for _, piece in group) / grid_rate))
    divided = {
        recording.source for recording, offset, _ in cuts if offset
    }  # no piece has the file's transcript
    kept = [index for index, (recording, _, _) in enumerate(cuts) if recording.source not in skipped]
    listed = [
        Segment(
            id=f"{recording.source}@{offset}",
            source=recording.source,
            offset=offset,
            length=steps,
            speaker=recording.speaker,
            transcript=None if recording.source in divided else transcript(recording.path),
        )
        for recording, offset, steps in (cuts[index] for index in kept)
    ]
    return SegmentList(listed, skipped), {name: [codes[i] for i in kept] for name, codes in tokens.items()}


def _write_shard(
    out: Path, shard: Shard, listed: SegmentList, tokens: Mapping[StreamName, list[Codes]]
) -> None:
    path = shard.segments_path(out)
    if path.exists() and documents.read(path, SegmentList).segments != listed.segments:
        raise UserError(
            f"The audio listed in {path} has changed since it was tokenized. Choose another folder."
        )
    documents.write(path, listed)
    for name, codes in tokens.items():
        record_writer.write_tokens(out, name, shard, [segment.id for segment in listed.segments], codes)


def corpus_fingerprint(corpus: Corpus) -> str:
    return tensors.fingerprint(
        [[(r.source, r.path.stat().st_size) for r in rs] for rs in corpus.splits.values()]
    )


def tokenize(corpus: Corpus, out: Path, semantic: SemanticTokenizer, codec: Codec, levels: int) -> None:
    encoders = stream_encoders(semantic, codec, levels)
    grid_rate = timegrid.shared_rate(semantic.exact_frame_rate, codec.exact_frame_rate)
    plan = _plan_shards(corpus)
    counts = {split: sum(shard.split == split for shard in plan) for split in records.SPLITS}
    record_writer.begin(out, records.RecordsManifest(grid_rate, counts, corpus_fingerprint(corpus)))
    for name, encoder in encoders.items():
        record_writer.begin_stream(out, name, encoder.manifest, encoder.vectors)

    missing = {
        shard: needed
        for shard in plan
        if (needed := {name: e for name, e in encoders.items() if not shard.tokens_path(out, name).exists()})
    }
    seconds = sum(recording.seconds for shard in missing for recording in plan[shard])
    with tqdm(desc="tokenize", total=seconds, unit="s", unit_scale=True, disable=None) as progress:
        for shard, needed in missing.items():
            _write_shard(out, shard, *tokenize_shard(plan[shard], needed, grid_rate, progress.update))

    skipped = corpus.skipped | record_writer.finish(out, list(encoders))
    atomic.write_text(out / "skipped.txt", "".join(f"{source}: {why}\n" for source, why in skipped.items()))
    for source, reason in skipped.items():
        log.warning("Skipped %s: %s.", source, reason)
    written = records.Records(out)
    train, held_out = (float(int(written.lengths(split).sum()) / grid_rate / 60) for split in records.SPLITS)
    if not train:
        raise UserError(f"No training audio could be read. The reasons are in {out / 'skipped.txt'}.")
    log.info("Wrote %s: %.1f min for training and %.1f min held out.", out, train, held_out)
