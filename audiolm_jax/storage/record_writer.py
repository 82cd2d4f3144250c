"""Writes records so that TFDS opens them. Each file appears whole, so a kill costs one shard at most."""

import itertools
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import google_crc32c
import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter

from audiolm_jax import atomic, files, limits
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location
from audiolm_jax.storage import documents, records, riegeli, tensors
from audiolm_jax.storage.records import (
    PlaceList,
    RecordsManifest,
    SegmentList,
    Shard,
    StreamManifest,
    StreamName,
)

_READERS = 16


def _features(levels: int) -> tfds.features.FeaturesDict:
    tokens = tfds.features.Tensor(shape=(None, levels), dtype=np.uint16, encoding="bytes")
    return tfds.features.FeaturesDict({"id": tfds.features.Text(), "tokens": tokens})


def begin(root: Location, manifest: RecordsManifest) -> None:
    """Starts new records, or checks that those in `root` come from the same corpus."""
    if not (root / records.MANIFEST).exists():
        atomic.require_vacant(root)
        documents.write(root / records.MANIFEST, manifest)
    stored = documents.read(root / records.MANIFEST, RecordsManifest)
    if stored != manifest:
        cause = (
            "other audio files" if stored.corpus != manifest.corpus else "tokenizers with other frame rates"
        )
        raise UserError(f"The records in {root} were made from {cause}. Choose another folder.")


def begin_stream(
    root: Location, name: StreamName, manifest: StreamManifest, vectors: np.ndarray | None
) -> None:
    if manifest.stream.size > limits.CODES:
        raise UserError(f"Records hold up to {limits.CODES} codes a level, not {manifest.stream.size}.")
    path = root / name / records.STREAM_MANIFEST
    if path.exists() and documents.read(path, StreamManifest).stream != manifest.stream:
        raise UserError(
            f"The {name} tokens in {root} come from another tokenizer or number of levels. Choose another "
            f"folder, or remove {root / name} to make that stream alone again."
        )
    if vectors is not None:
        tensors.write(root / name / records.VECTORS, {"vectors": vectors})
    documents.write(path, manifest)


def write_tokens(
    root: Location, name: StreamName, shard: Shard, ids: Sequence[str], tokens: Sequence[np.ndarray]
) -> None:
    arrays = [codes.astype("<u2") for codes in tokens]
    with atomic.new_file(shard.tokens_path(root, name)) as draft:
        # Uncompressed, so that readers can fetch one segment's bytes alone.
        writer = ArrayRecordWriter(str(draft), "group_size:1,uncompressed")
        features = _features(arrays[0].shape[1] if arrays else 1)
        for segment_id, codes in zip(ids, arrays, strict=True):
            writer.write(features.serialize_example({"id": segment_id, "tokens": codes}))
        writer.close()
        written = draft.read_bytes()
    contents = [codes.tobytes() for codes in arrays]
    places = PlaceList(
        riegeli.offsets(written, contents), list(map(google_crc32c.value, contents)), len(written)
    )
    documents.write(shard.places_path(root, name), places)


def finished_shards(root: Location, name: StreamName, shards: Iterable[Shard]) -> set[Shard]:
    there = {root / name / relative for relative in files.listing(root / name)}
    return {
        shard for shard in shards if {shard.tokens_path(root, name), shard.places_path(root, name)} <= there
    }


def _joined(lists: Iterable[Sequence[int]], dtype: type) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(lists), dtype)


def _finish_stream(root: Location, name: StreamName, manifest: RecordsManifest, pool: Executor) -> None:
    index, splits = {}, []
    for split in records.SPLITS:
        paths = [shard.places_path(root, name) for shard in records.shards_of(manifest, split)]
        lists = list(pool.map(documents.read, paths, itertools.repeat(PlaceList)))
        index[f"{split}/offsets"] = _joined((places.offsets for places in lists), np.int64)
        index[f"{split}/checksums"] = _joined((places.checksums for places in lists), np.uint32)
        if lists:
            counts = [len(places.offsets) for places in lists]
            splits.append(tfds.core.SplitInfo(split, counts, sum(places.file_size for places in lists)))
    levels = documents.read(root / name / records.STREAM_MANIFEST, StreamManifest).stream.levels
    tfds.folder_dataset.write_metadata(
        data_dir=os.fspath(records.dataset_folder(root, name)),
        features=_features(levels),
        split_infos=splits,
        check_data=False,
    )
    tensors.write(root / name / records.INDEX, index)


def reopen(root: Location, names: Iterable[StreamName]) -> None:
    """Marks those streams, and so the records, as unfinished."""
    for name in names:
        for folder in (root, root / name):
            (folder / records.INDEX).unlink(missing_ok=True)


def finish(root: Location, names: Sequence[StreamName], skipped: dict[str, str]) -> dict[str, str]:
    """Writes TFDS's metadata and the indexes once every shard is there. Returns all the skipped files."""
    manifest = documents.read(root / records.MANIFEST, RecordsManifest)
    index: dict[str, np.ndarray] = {}

    def summary(shard: Shard) -> tuple[list[int], dict[str, str]]:
        listed = documents.read(shard.segments_path(root), SegmentList)
        return [segment.length for segment in listed.segments], listed.skipped

    with ThreadPoolExecutor(_READERS) as pool:
        for split in records.SPLITS:
            summaries = list(pool.map(summary, records.shards_of(manifest, split)))
            index[f"{split}/lengths"] = _joined((lengths for lengths, _ in summaries), np.int32)
            index[f"{split}/shard_starts"] = np.cumsum([0, *(len(lengths) for lengths, _ in summaries)])
            skipped = skipped | {source: why for _, reasons in summaries for source, why in reasons.items()}
        for name in names:
            if not (root / name / records.INDEX).exists():
                _finish_stream(root, name, manifest, pool)
    atomic.write_text(
        root / records.SKIPPED, "".join(f"{source}: {why}\n" for source, why in skipped.items())
    )
    tensors.write(root / records.INDEX, index)
    return skipped
