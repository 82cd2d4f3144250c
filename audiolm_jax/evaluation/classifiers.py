"""Trains the classifier on labelled utterances, in the one trainer, and runs it over clips of any length."""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from audiolm_jax import hosts, runtime
from audiolm_jax.audio import Clip
from audiolm_jax.data.loader import Share
from audiolm_jax.evaluation.utterances import Utterance, by_key
from audiolm_jax.evaluation.work import Work, batches
from audiolm_jax.layers.weights import template_of, with_stored_weights
from audiolm_jax.models import classifier
from audiolm_jax.models.classifier import BINS, FRAMES, ClassifierSpec
from audiolm_jax.models.layout import Example
from audiolm_jax.storage import checkpoints, documents, lease, tensors
from audiolm_jax.tokenizers import filterbank
from audiolm_jax.training import trainer
from audiolm_jax.training.config import TrainerConfig
from audiolm_jax.training.optimizers import OptimizerConfig

SHORTEST_SECONDS = 1.01  # a crop, whichever way resampling rounds
PROTOCOL = (
    "The classifier is the paper's: six blocks of 3x1 and 1x3 convolutions on 1 s of 64 log-mel bins. A "
    "clip's score is the mean of its log-probabilities over windows that start every 250 ms."
)
_HOP, _WINDOWS = FRAMES // 4, 16  # those are run at once
_BATCH = 32

_run = jax.jit(lambda model, windows: model(windows))


def _log_mel(clip: Clip) -> Float[np.ndarray, "frames bins"]:
    return filterbank.log_mel(clip.at(filterbank.SAMPLE_RATE), BINS).astype(np.float16)


class Heard(NamedTuple):
    log_probs: Float[np.ndarray, "classes"]
    embedding: Float[np.ndarray, "width"]


class Trained:
    def __init__(self, spec: ClassifierSpec, weights: Mapping[str, np.ndarray]) -> None:
        self.spec, self.weights, self.fingerprint = spec, weights, tensors.fingerprint(weights)
        self._model = with_stored_weights(template_of(spec.build), jax.device_put(weights), "the classifier")

    def hear(self, pieces: Iterable[Clip]) -> Heard:
        """The means over all windows, of which the pieces must hold at least one."""
        sums, count = [0.0, 0.0], 0
        for frames in map(_log_mel, pieces):
            for starts in batches(range(0, len(frames) - FRAMES + 1, _HOP), _WINDOWS):
                padded = np.resize(starts, _WINDOWS)
                outputs = jax.device_get(_run(self._model, frames[padded[:, None] + np.arange(FRAMES)]))
                sums = [total + x[: len(starts)].sum(0) for total, x in zip(sums, outputs, strict=True)]
                count += len(starts)
        logits, embedding = (np.asarray(total) / count for total in sums)
        return Heard(logits - np.logaddexp.reduce(logits), embedding)

    def hear_all(self, utterances: Sequence[Utterance], work: Work) -> list[Heard]:
        def compute(batch: Sequence[Utterance]) -> Iterable[Any]:
            return ([x.tolist() for x in self.hear([utterance.read()])] for utterance in batch)

        done = work.each("classify", self.fingerprint, by_key(utterances), compute)
        return [Heard(*map(np.array, done[utterance.key])) for utterance in utterances]

    def names(self, utterances: Sequence[Utterance], work: Work) -> list[str]:
        return [self.spec.classes[heard.log_probs.argmax()] for heard in self.hear_all(utterances, work)]


@dataclasses.dataclass
class _Crops:
    """The trainer's feed. All classes are equally likely, and so are all the crops of one class."""

    frames: Float[np.ndarray, "frames bins"]  # of all the clips, end to end
    starts: list[np.ndarray]  # for each class, of its clips
    odds: list[np.ndarray]  # likewise: the running count of their crops
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)

    def _crop(self, index: int) -> tuple[np.ndarray, int]:
        rng = np.random.default_rng(index)
        label = int(rng.integers(len(self.odds)))
        crop = rng.integers(self.odds[label][-1])
        clip = self.odds[label].searchsorted(crop, side="right")
        start = self.starts[label][clip] + self.odds[label][clip] - 1 - crop
        return self.frames[start : start + FRAMES], label

    def batches(self, steps: range, share: Share, states: Sequence[bytes]) -> Generator[Example]:
        for step in steps:
            crops, labels = zip(
                *(self._crop(step * share.batch_size + row) for row in share.rows), strict=True
            )
            yield {"log_mel": np.stack(crops), "labels": np.array(labels, np.int32)}

    def state(self) -> bytes:
        return b""


@contextlib.contextmanager
def _crops(classes: Iterable[Sequence[Utterance]]) -> Iterator[_Crops]:
    """The spectrograms wait in a temporary file: 100 hours are 4.6 GB."""
    with tempfile.TemporaryFile() as file:
        starts, odds, written = [], [], 0
        for utterances in tqdm(classes, "spectrograms", unit="class", delay=2, disable=None):
            lengths = np.array([file.write(_log_mel(x.read()).tobytes()) // (2 * BINS) for x in utterances])
            starts.append(written + lengths.cumsum() - lengths)
            odds.append((lengths - FRAMES + 1).cumsum())
            written += lengths.sum()
        file.flush()
        yield _Crops(np.memmap(file, np.float16, "r").reshape(-1, BINS), starts, odds)


def train(
    name: str, classes: Mapping[str, Sequence[Utterance]], steps: int | None, fewest_steps: int, work: Work
) -> tuple[Trained, int]:
    """With the steps that it took. By default, they draw about as many seconds as there are."""
    spec = ClassifierSpec(tuple(classes), classifier.WIDTHS, runtime.fastest_compute_type())
    batch_size = math.ceil(_BATCH / jax.device_count()) * jax.device_count()
    seconds = sum(utterance.seconds for utterances in classes.values() for utterance in utterances)
    steps = steps or max(fewest_steps, round(seconds / batch_size))
    optimizer = OptimizerConfig(base_learning_rate=2e-3, warmup_steps=steps // 10)
    config = TrainerConfig(
        steps,
        batch_size,
        optimizer,
        checkpoint_period=200,
        keep_checkpoints=1,
        lease_seconds=lease.SHORT_TERM,
    )
    keys = [[utterance.key for utterance in utterances] for utterances in classes.values()]
    description = checkpoints.Description(documents.to_json(spec), {}, config.identity)
    folder = work.folder(name, (documents.to_json(description), keys, steps))
    latest = checkpoints.whole(folder)
    if not latest or latest.step < steps:
        with _crops(classes.values()) as feed:
            problem = trainer.Problem(
                spec.build, description, dict, feed, [], {}, lambda _: spec.training_flops()
            )
            trainer.train(problem, config, folder, on_start=lambda: None)
        hosts.wait_for_all()
    return Trained(spec, checkpoints.find(folder).read("weights")), steps
