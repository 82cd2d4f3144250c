"""Records of random tokens at the paper's rates, for what needs no real ones."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from audiolm_jax.paths import Location
from audiolm_jax.pipeline.paper import STREAMS_USED
from audiolm_jax.storage import documents, record_writer, records
from audiolm_jax.storage.records import RecordsManifest, Segment, SegmentList, Shard, StreamManifest

GRID_RATE = Fraction(25)


def write(root: Location, seconds: Sequence[int], shards: int = 1, seed: int = 0) -> Location:
    """Every training shard, and the one that is held out, has segments of those `seconds`."""
    manifest = RecordsManifest(GRID_RATE, {"train": shards, "validation": 1}, f"made up from seed {seed}")
    record_writer.begin(root, manifest)
    for name, stream in STREAMS_USED.items():
        record_writer.begin_stream(root, name, StreamManifest(stream, "/made-up"), None)
    rng = np.random.default_rng(seed)
    every: list[Shard] = [shard for split in records.SPLITS for shard in records.shards_of(manifest, split)]
    for shard in every:
        ids = [f"{shard.list_name}/{at}" for at in range(len(seconds))]
        listed = [Segment(x, x, 0, int(n * GRID_RATE), None, None) for x, n in zip(ids, seconds, strict=True)]
        documents.write(shard.segments_path(root), SegmentList(listed, {}))
        for name, stream in STREAMS_USED.items():
            tokens = [
                rng.integers(stream.size, size=(int(n * stream.frame_rate), stream.levels)) for n in seconds
            ]
            record_writer.write_tokens(root, name, shard, ids, tokens)
    record_writer.finish(root, list(STREAMS_USED), {})
    return root
