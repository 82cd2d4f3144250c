"""What each step of a run will roughly cost.

The rates below are those of the default tokenizers on two CPU cores, and stand for any pretrained one. One
timed matrix product scales them to the machine in hand.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from audiolm_jax import runtime
from audiolm_jax.layers.weights import template_of, weights_of
from audiolm_jax.models.pretraining import Pretraining
from audiolm_jax.models.soundstorm import SoundStormSpec
from audiolm_jax.models.soundstream import SoundStreamTraining
from audiolm_jax.models.spec import Spec
from audiolm_jax.models.w2v_bert import W2vBertTraining
from audiolm_jax.pipeline.fit_semantic import SemanticConfig
from audiolm_jax.pipeline.pretrain import TokenizerJob
from audiolm_jax.pipeline.run_config import USUAL_ENCODER_RATE, RunConfig
from audiolm_jax.pipeline.train_job import TrainJob
from audiolm_jax.tokenizers.interfaces import Codec

_REFERENCE_FLOPS = 430e9  # of that product, where the rates were measured
_SPEAKING, _ENCODER_LAYER, _CODEC = 0.077, 0.009, 0.054  # seconds for each second of audio
_STARTUP = 12  # seconds to load weights or to compile, on any machine
_ENCODER_LAYER_BYTES, _CODEC_BYTES, _FLAC_BYTES = 97e6, 385e6, 27e3
_EVALUATING, _EVALUATION_BYTES = 650, 140e6  # seconds, but for decoding
_EVALUATED_SECONDS = 100  # of audio, were each clip decoded alone
_CACHED_WIDTH = 400  # a model this wide spends half its time outside the matrix products
_MEMORY_BYTES_PER_FLOP = 0.05
_PRETRAINING_OVERHEAD = 4


class Cost(NamedTuple):
    work: str
    seconds: float
    disk_bytes: float


class _Tokenizer(NamedTuple):
    rate: Fraction  # frames a second
    seconds: float  # of work, for each second of audio
    disk_bytes: float


def _weight_bytes(model: Pretraining) -> int:
    return sum(4 * x.size for x in weights_of(template_of(model.build)).values())


class Estimator:
    def __init__(
        self,
        seconds: float,
        config: RunConfig,
        encoder: W2vBertTraining | None,
        codec: Codec | SoundStreamTraining,
    ) -> None:
        """For a corpus of `seconds`. With no `encoder` to train, it is a pretrained one."""
        self._seconds = seconds
        self._flops = runtime.peak_flops()
        self._slowdown = _REFERENCE_FLOPS / self._flops
        depth = config.semantic.layer if config.semantic else 0
        layers = depth * _ENCODER_LAYER * self._slowdown, depth * _ENCODER_LAYER_BYTES
        self._encoder = self._own(encoder) if encoder else _Tokenizer(USUAL_ENCODER_RATE, *layers)
        if isinstance(codec, Codec):
            self._codec = _Tokenizer(codec.exact_frame_rate, _CODEC * self._slowdown, _CODEC_BYTES)
            codes, self._sample_rate = codec.codebook_size, codec.sample_rate
        else:
            self._codec = self._own(codec)
            codes, self._sample_rate = codec.network.codes, codec.network.sample_rate
        self._streams = config.streams(self._codec.rate, codes, self._encoder.rate)

    def _own(self, model: Pretraining) -> _Tokenizer:
        return _Tokenizer(
            model.rates[1], model.training_flops(0) / model.crop_seconds / self._flops, _weight_bytes(model)
        )

    def pretrain(self, job: TokenizerJob, first_step: int) -> Cost:
        steps = range(first_step + 1, job.trainer.train_steps + 1)
        flops = job.trainer.batch_size * sum(map(job.model.training_flops, steps))
        disk = (1 + 3 * job.trainer.keep_checkpoints) * _weight_bytes(job.model)
        return Cost(f"{len(steps):,} steps", 2 * _STARTUP + _PRETRAINING_OVERHEAD * flops / self._flops, disk)

    def speak(self) -> Cost:
        return Cost(
            f"{self._seconds / 60:.1f} min of speech", self._seconds * _SPEAKING, self._seconds * _FLAC_BYTES
        )

    def fit(self, config: SemanticConfig) -> Cost:
        seconds = min(self._seconds, float(config.max_frames / self._streams["semantic"].frame_rate))
        time = seconds * self._encoder.seconds
        return Cost(f"{seconds / 60:.1f} min of audio", _STARTUP + time, self._encoder.disk_bytes)

    def tokenize(self) -> Cost:
        time = self._seconds * (self._encoder.seconds + self._codec.seconds)
        tokens = self._seconds * sum(x.frame_rate * x.levels for x in self._streams.values())
        return Cost(f"{self._seconds / 60:.1f} min of audio", _STARTUP + time, 2 * tokens)

    def spec(self, job: TrainJob) -> Spec:
        """As it will be if the records turn out as expected."""
        return job.model.spec_without_records(self._streams, "float32")

    def _parameters(self, job: TrainJob) -> float:
        """Roughly: those that a position meets."""
        spec = self.spec(job)
        per_frame = spec.rows if isinstance(spec, SoundStormSpec) else spec.tokens.target.levels
        return spec.training_flops() / 6 / (spec.tokens.frames * per_frame)

    def train(self, job: TrainJob, steps: int) -> Cost:
        network = job.model.network
        flops = steps * job.trainer.batch_size * self.spec(job).training_flops()
        overhead = (4 / 3 if network.remat else 1) * (1 + _CACHED_WIDTH / network.width)
        disk = 12 * self._parameters(job) * job.trainer.keep_checkpoints  # float32 weights and two moments
        return Cost(f"{steps:,} steps", _STARTUP + overhead * flops / self._flops, disk)

    def export(self, jobs: Sequence[TrainJob]) -> Cost:
        disk = 4 * sum(map(self._parameters, jobs)) + self._encoder.disk_bytes + self._codec.disk_bytes
        return Cost(f"{len(jobs)} stages", 2 * _STARTUP, disk)

    def _decoding_flops(self, job: TrainJob) -> float:
        """For a second of audio. Going token by token waits for memory, which counts as work."""
        spec = self.spec(job)
        tokens = spec.tokens
        if isinstance(spec, SoundStormSpec):
            per_frame = sum(spec.schedule(spec.passes)) * spec.pass_flops(tokens.frames) / tokens.frames
        else:
            per_frame = tokens.target.levels * 2 * self._parameters(job) / _MEMORY_BYTES_PER_FLOP
        return per_frame * tokens.frame_rate

    def samples(self, jobs: Sequence[TrainJob], seconds: float) -> Cost:
        time = seconds * (sum(map(self._decoding_flops, jobs)) / self._flops + self._codec.seconds)
        return Cost(f"{seconds:.0f} s of audio", 3 * _STARTUP + time, 2 * seconds * self._sample_rate)

    def evaluate(self, jobs: Sequence[TrainJob]) -> Cost:
        """For a first time. A rerun finds most of it done."""
        decoding = _EVALUATED_SECONDS * sum(map(self._decoding_flops, jobs)) / self._flops
        return Cost("the tables, the report", decoding + _EVALUATING * self._slowdown, _EVALUATION_BYTES)


def table(costs: Mapping[str, Cost]) -> str:
    total = Cost("", sum(c.seconds for c in costs.values()), sum(c.disk_bytes for c in costs.values()))
    rows = [
        f"  {name:18}{cost.work:24}{cost.seconds / 60:9.1f} min{cost.disk_bytes / 1e6:9,.0f} MB"
        for name, cost in {**costs, "in all": total}.items()
    ]
    return "\n".join(
        ["Steps to go, with their rough time and disk space on this machine, downloads aside:", *rows]
    )
