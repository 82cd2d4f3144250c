"""What each step of a run will roughly cost.

The rates below are those of the default tokenizers on two CPU cores. One timed matrix product scales them
to the machine in hand.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from audiolm_jax import runtime
from audiolm_jax.data.tasks import CROP_SECONDS
from audiolm_jax.pipeline.fit_semantic import SemanticConfig
from audiolm_jax.pipeline.train_job import TrainJob
from audiolm_jax.tokenizers.interfaces import Codec

_REFERENCE_FLOPS = 430e9  # of that product, where the rates were measured
_SPEAKING, _ENCODER_LAYER, _CODEC = 0.077, 0.009, 0.054  # seconds for each second of audio
_STARTUP = 12  # seconds to load weights or to compile, on any machine
_ENCODER_RATE, _ENCODER_LAYER_BYTES, _CODEC_BYTES, _FLAC_BYTES = 50, 97e6, 385e6, 27e3
_CACHED_WIDTH = 400  # a model this wide spends half its time outside the matrix products
_MEMORY_BYTES_PER_FLOP = 0.05


class Cost(NamedTuple):
    work: str
    seconds: float
    disk_bytes: float


class Estimator:
    def __init__(self, seconds: float, semantic: SemanticConfig, codec: Codec, levels: int) -> None:
        """For a corpus of `seconds`."""
        self._seconds, self._semantic, self._codec, self._levels = seconds, semantic, codec, levels
        self._flops = runtime.peak_flops()
        self._slowdown = _REFERENCE_FLOPS / self._flops
        self._semantic_rate = _ENCODER_RATE / semantic.pool
        self._encoder_bytes = semantic.layer * _ENCODER_LAYER_BYTES

    def speak(self) -> Cost:
        return Cost(
            f"{self._seconds / 60:.1f} min of speech", self._seconds * _SPEAKING, self._seconds * _FLAC_BYTES
        )

    def fit(self) -> Cost:
        seconds = min(self._seconds, self._semantic.max_frames / self._semantic_rate)
        time = seconds * self._semantic.layer * _ENCODER_LAYER * self._slowdown
        return Cost(f"{seconds / 60:.1f} min of audio", _STARTUP + time, self._encoder_bytes)

    def tokenize(self) -> Cost:
        time = self._seconds * (self._semantic.layer * _ENCODER_LAYER + _CODEC) * self._slowdown
        tokens = self._seconds * (self._semantic_rate + self._codec.frame_rate * self._levels)
        return Cost(f"{self._seconds / 60:.1f} min of audio", _STARTUP + time, 2 * tokens)

    def _stage(self, job: TrainJob) -> tuple[float, float]:
        """Tokens a second of audio, and the parameters that each token meets."""
        network, coarse, codec = job.model.network, job.model.coarse_levels, self._codec
        rate, classes = {
            "semantic": (self._semantic_rate, self._semantic.clusters),
            "coarse": (codec.frame_rate * coarse, codec.codebook_size),
            "fine": (codec.frame_rate * (self._levels - coarse), codec.codebook_size),
        }[job.model.name]
        return rate, network.width * (network.layers * (4 * network.width + 2 * network.mlp_width) + classes)

    def train(self, job: TrainJob, steps: int) -> Cost:
        (rate, parameters), network = self._stage(job), job.model.network
        length = rate * (job.model.crop_seconds or CROP_SECONDS[job.model.name])
        per_token = (8 if network.remat else 6) * (parameters + network.layers * network.width * length)
        flops = steps * job.trainer.batch_size * length * per_token * (1 + _CACHED_WIDTH / network.width)
        disk = 12 * parameters * job.trainer.keep_checkpoints  # float32 weights and two moments
        return Cost(f"{steps:,} steps", _STARTUP + flops / self._flops, disk)

    def export(self, jobs: Sequence[TrainJob]) -> Cost:
        weights = 4 * sum(self._stage(job)[1] for job in jobs)
        return Cost("3 stages, 2 tokenizers", 2 * _STARTUP, weights + self._encoder_bytes + _CODEC_BYTES)

    def samples(self, jobs: Sequence[TrainJob], seconds: float) -> Cost:
        read = sum(
            2 * rate * parameters for rate, parameters in map(self._stage, jobs)
        )  # decoding waits for these
        time = seconds * (read / (_MEMORY_BYTES_PER_FLOP * self._flops) + _CODEC * self._slowdown)
        return Cost(f"{seconds:.0f} s of audio", 3 * _STARTUP + time, 2 * seconds * self._codec.sample_rate)


def table(costs: Mapping[str, Cost]) -> str:
    total = Cost("", sum(c.seconds for c in costs.values()), sum(c.disk_bytes for c in costs.values()))
    rows = [
        f"  {name:16}{cost.work:24}{cost.seconds / 60:9.1f} min{cost.disk_bytes / 1e6:9,.0f} MB"
        for name, cost in {**costs, "in all": total}.items()
    ]
    return "\n".join(
        ["Steps to go, with their rough time and disk space on this machine, downloads aside:", *rows]
    )
