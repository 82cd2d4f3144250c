"""The detector of a bundle's own speech: how it is kept in the bundle, and how it scores a file."""

import dataclasses
import itertools
import math
from fractions import Fraction

from audiolm_jax import audio
from audiolm_jax.data import segments
from audiolm_jax.errors import UserError
from audiolm_jax.evaluation.classifiers import Trained
from audiolm_jax.models.classifier import ClassifierSpec
from audiolm_jax.paths import Location
from audiolm_jax.storage import bundles, documents
from audiolm_jax.storage.results import Score

REAL, GENERATED = "real", "generated"
_MANIFEST = f"{bundles.DETECTOR}.json"
_GRID, _PIECE_SECONDS = Fraction(4), 60


def _weights_name(fingerprint: str) -> str:
    return f"{bundles.DETECTOR}_{fingerprint}"


def save(bundle: Location, trained: Trained, data: str, accuracy: Score) -> None:
    """An earlier one stays whole until this one is."""
    earlier = list(bundle.glob(f"{_weights_name('*')}.safetensors"))
    fingerprint = bundles.write_weights(bundle, _weights_name(trained.fingerprint), trained.weights)
    stored = bundles.BundledDetector(documents.to_json(trained.spec), fingerprint, data, accuracy)
    documents.write(bundle / _MANIFEST, stored)
    for path in earlier:
        if path.stem != _weights_name(fingerprint):
            path.unlink()


@dataclasses.dataclass(frozen=True)
class Detector:
    stored: bundles.BundledDetector
    trained: Trained

    def score(self, path: Location) -> float:
        """From 0 for real audio to 1 for the bundle's. A file of any length takes the memory of a minute."""
        pieces = (x.clip for x in segments.cut(audio.stream_audio(path), _GRID, _PIECE_SECONDS))
        first = next(pieces)
        if first.seconds < 1:
            raise audio.UnreadableAudio(path, "it is shorter than the detector's window of 1 s")
        heard = self.trained.hear(itertools.chain([first], pieces))
        return math.exp(heard.log_probs[self.trained.spec.classes.index(GENERATED)])


def load(bundle: Location) -> Detector:
    path = bundle / _MANIFEST
    bundles.read_manifest(bundle)
    if not path.exists():
        raise UserError(f"{bundle} has no detector yet. Train one: audiolm eval {bundle} --table detector")
    stored = documents.read(path, bundles.BundledDetector)
    weights = bundles.read_weights(bundle, _weights_name(stored.fingerprint), stored.fingerprint)
    return Detector(stored, Trained(documents.from_json(ClassifierSpec, stored.model, path), weights))
