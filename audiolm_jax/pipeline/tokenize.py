"""Turns a corpus into records, shard by shard, on every device. A rerun makes only what is missing."""

import dataclasses
import itertools
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import Any, cast

import jax
from tqdm import tqdm

from audiolm_jax import hosts
from audiolm_jax.data import fidelity, shards
from audiolm_jax.data.corpus import Corpus
from audiolm_jax.data.recordings import Recording
from audiolm_jax.data.shards import Encoders, Tokenizers
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location
from audiolm_jax.storage import documents, lease, record_writer, records
from audiolm_jax.storage.records import SegmentList, Shard, StreamName
from audiolm_jax.tokenizers.interfaces import Codec

log = logging.getLogger(__name__)

_SKIPS_SHOWN = 20


@dataclasses.dataclass(frozen=True)
class ShardJob:
    out: Location
    shard: Shard
    recordings: list[Recording]
    streams: list[StreamName]  # those that it still lacks
    seconds: float

    def run(self, encoders: Encoders, advance: Callable[[float], object] = lambda seconds: None) -> None:
        needed = {name: encoders[name] for name in self.streams}
        listed, tokens = shards.tokenize_shard(
            self.recordings, needed, shards.grid_rate_of(encoders), advance
        )
        path = self.shard.segments_path(self.out)
        if not path.exists():
            documents.write(path, listed)
        elif documents.read(path, SegmentList).segments != listed.segments:
            raise UserError(
                f"The audio listed in {path} has changed since it was tokenized. Choose another folder."
            )
        for name, codes in tokens.items():
            record_writer.write_tokens(self.out, name, self.shard, [s.id for s in listed.segments], codes)


Runner = Callable[[Sequence[ShardJob], Tokenizers, Encoders], None]  # the encoders are loaded already


def on_local_devices(jobs: Sequence[ShardJob], tokenizers: Tokenizers, loaded: Encoders) -> None:
    """A thread for each device, with its own copy of the weights."""
    devices, stopped = jax.local_devices()[: len(jobs)], threading.Event()
    waiting: queue.SimpleQueue[ShardJob | None] = queue.SimpleQueue()
    for job in [*jobs[len(devices) :], *[None] * len(devices)]:
        waiting.put(job)
    total = sum(job.seconds for job in jobs)
    progress = tqdm(desc="tokenize", total=total, unit="s", unit_scale=True, disable=None)

    def advance(seconds: float) -> None:
        if stopped.is_set():
            raise CancelledError
        progress.update(min(seconds, total - progress.n))  # the total is an estimate

    def serve(device: Any, first: ShardJob) -> None:
        with jax.default_device(device):
            encoders = loaded if device == devices[0] else tokenizers.load()
            for job in itertools.chain([first], iter(waiting.get, None)):
                job.run(encoders, advance)
                if progress.disable:
                    log.info(
                        "Tokenized %s shard %d of %d.", job.shard.split, job.shard.index + 1, job.shard.count
                    )

    with progress, ThreadPoolExecutor(max(1, len(devices))) as pool:
        try:
            for served in as_completed(
                [pool.submit(serve, *pair) for pair in zip(devices, jobs, strict=False)]
            ):
                served.result()
        finally:
            stopped.set()


def _begin(
    corpus: Corpus, out: Location, planned: Sequence[Shard], encoders: Encoders, least_fidelity: float
) -> None:
    acoustic = encoders["acoustic"]
    if not (out / "acoustic" / records.STREAM_MANIFEST).exists():
        fidelity.require(
            cast(Codec, acoustic.tokenizer), acoustic.levels, corpus.splits["train"], least_fidelity
        )
    counts = {split: sum(shard.split == split for shard in planned) for split in records.SPLITS}
    record_writer.begin(
        out, records.RecordsManifest(shards.grid_rate_of(encoders), counts, corpus.fingerprint)
    )
    for name, encoder in encoders.items():
        record_writer.begin_stream(out, name, encoder.manifest, encoder.vectors)


def _finish(corpus: Corpus, out: Location, names: Sequence[StreamName]) -> None:
    skipped = record_writer.finish(out, names, corpus.skipped)
    for source, reason in list(skipped.items())[:_SKIPS_SHOWN]:
        log.warning("Skipped %s: %s.", source, reason)
    if len(skipped) > _SKIPS_SHOWN:
        log.warning("Skipped %d files in all. %s lists them.", len(skipped), out / records.SKIPPED)
    written = records.Records(out)
    train, held_out = (
        float(int(written.lengths(split).sum()) / written.manifest.grid_rate / 60) for split in records.SPLITS
    )
    if not train:
        raise UserError(f"No training audio could be read. The reasons are in {out / records.SKIPPED}.")
    log.info("Wrote %s: %.1f min for training and %.1f min held out.", out, train, held_out)


def tokenize(
    corpus: Corpus,
    out: Location,
    tokenizers: Tokenizers,
    runner: Runner = on_local_devices,
    least_fidelity: float = fidelity.LEAST,
) -> None:
    encoders, planned = tokenizers.load(), shards.plan(corpus)
    hosts.on_first(lambda: _begin(corpus, out, list(planned), encoders, least_fidelity))
    with lease.held_by_all(out):
        finished = {name: record_writer.finished_shards(out, name, planned) for name in encoders}
        jobs = [
            ShardJob(out, shard, recordings, missing, corpus.seconds_in(recordings))
            for shard, recordings in planned.items()
            if (missing := [name for name in encoders if shard not in finished[name]])
        ]
        hosts.wait_for_all()  # so that all have seen the same shards missing
        hosts.on_first(lambda: record_writer.reopen(out, {name for job in jobs for name in job.streams}))
        if len(jobs) < len(planned):
            log.info("%d of %d shards are there already.", len(planned) - len(jobs), len(planned))
        runner(jobs[jax.process_index() :: jax.process_count()], tokenizers, encoders)
        hosts.wait_for_all()
        hosts.on_first(lambda: _finish(corpus, out, list(encoders)))
