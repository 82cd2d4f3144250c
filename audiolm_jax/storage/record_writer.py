"""Writes records so that TFDS opens them. Each file appears whole, so a kill costs one shard at most."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter

from audiolm_jax import atomic
from audiolm_jax.errors import UserError
from audiolm_jax.storage import documents, records, tensors
from audiolm_jax.storage.records import RecordsManifest, SegmentList, Shard, StreamManifest, StreamName


def _features(levels: int) -> dict[str, tfds.features.FeatureConnector]:
    return {
        "id": tfds.features.Text(),
        "tokens": tfds.features.Tensor(shape=(None, levels), dtype=np.uint16, encoding="bytes"),
    }


def begin(root: Path, manifest: RecordsManifest) -> None:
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


def begin_stream(root: Path, name: StreamName, manifest: StreamManifest, vectors: np.ndarray | None) -> None:
    if manifest.stream.size > 2**16:
        raise UserError(f"Records hold up to {2**16} codes a level, not {manifest.stream.size}.")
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
    root: Path, name: StreamName, shard: Shard, ids: Sequence[str], tokens: Sequence[np.ndarray]
) -> None:
    with atomic.new_file(shard.tokens_path(root, name)) as draft:
        writer = ArrayRecordWriter(str(draft), "group_size:1")
        for segment_id, codes in zip(ids, tokens, strict=True):
            values = {"id": segment_id, "tokens": codes.astype("<u2")}
            # Protocol buffers merge when joined, and joining fixes the order: the reader needs tokens last.
            parts = (
                tfds.features.FeaturesDict({key: feature}).serialize_example({key: values[key]})
                for key, feature in _features(codes.shape[1]).items()
            )
            writer.write(b"".join(parts))
        writer.close()


def finish(root: Path, names: Sequence[StreamName]) -> dict[str, str]:
    """Writes TFDS's metadata and the index once every shard is there. Returns the skipped files."""
    manifest = documents.read(root / records.MANIFEST, RecordsManifest)
    index, counts = {}, {}
    skipped: dict[str, str] = {}
    for split in records.SPLITS:
        lists = [
            documents.read(s.segments_path(root), SegmentList) for s in records.shards_of(manifest, split)
        ]
        counts[split] = [len(listed.segments) for listed in lists]
        index[f"{split}/lengths"] = np.array(
            [s.length for listed in lists for s in listed.segments], np.int32
        )
        index[f"{split}/shard_starts"] = np.cumsum([0, *counts[split]])
        skipped |= {source: reason for listed in lists for source, reason in listed.skipped.items()}
    for name in names:
        folder = records.dataset_folder(root, name)
        splits = [
            tfds.core.SplitInfo(
                split, counts[split], sum(s.tokens_path(root, name).stat().st_size for s in shards)
            )
            for split in records.SPLITS
            if (shards := records.shards_of(manifest, split))
        ]
        tfds.folder_dataset.write_metadata(
            data_dir=os.fspath(folder),
            features=_features(
                documents.read(root / name / records.STREAM_MANIFEST, StreamManifest).stream.levels
            ),
            split_infos=splits,
            check_data=False,
        )
    tensors.write(root / records.INDEX, index)
    return skipped
