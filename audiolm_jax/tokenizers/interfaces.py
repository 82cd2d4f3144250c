"""What the rest of the system asks of a codec and of an encoder."""

import abc
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from audiolm_jax.audio import Wave
from audiolm_jax.errors import UserError
from audiolm_jax.storage.pretrained import is_folder

Codes = Int[np.ndarray, "frames levels"]
Features = Float[np.ndarray, "frames width"]


def check_ids(ids: np.ndarray, size: int, what: str) -> None:
    """JAX clamps an index that is out of range without a word, so ids are checked on the host."""
    if ids.dtype.kind not in "iu" or (ids.size and not 0 <= ids.min() <= ids.max() < size):
        raise UserError(f"{what} must be whole numbers from 0 to {size - 1}.")


def padded_rows(signals: Sequence[np.ndarray], rows: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """A batch of that shape, filled up with zeros, and each row's own length."""
    batch = np.zeros((rows, length, *signals[0].shape[1:]), signals[0].dtype)
    lengths = np.zeros(rows, np.int32)
    for row, signal in enumerate(signals):
        batch[row, : len(signal)], lengths[row] = signal, len(signal)
    return batch, lengths


class Tokenizer(abc.ABC):
    sample_rate: int
    hop: int  # samples a frame
    name: str  # the hub name or folder that it came from
    fingerprint: str  # changes with any weight or setting that changes the output

    @property
    def public_name(self) -> str:
        """The name without a folder's location, for files that get shared."""
        return Path(self.name).name if is_folder(self.name) else self.name

    @property
    def exact_frame_rate(self) -> Fraction:
        return Fraction(self.sample_rate, self.hop)

    @property
    def frame_rate(self) -> float:
        return float(self.exact_frame_rate)

    @abc.abstractmethod
    def save(self, folder: Path) -> None:
        """Writes a folder that loads to the same fingerprint."""


class Codec(Tokenizer):
    levels: int
    codebook_size: int
    caveats: tuple[str, ...] = ()  # how it is unlike SoundStream, where that changes what a table means
    is_semantic: bool = False  # whether its first level was trained to hold what is said

    @abc.abstractmethod
    def encode(self, wave: Wave, levels: int | None = None) -> Codes:
        """ceil(samples / hop) frames of the first `levels` levels, or of all."""

    @abc.abstractmethod
    def decode(self, codes: Codes) -> Wave:
        """frames x hop samples, from any number of levels."""

    def encode_batch(self, waves: Sequence[Wave], levels: int | None = None) -> list[Codes]:
        return [self.encode(wave, levels) for wave in waves]

    def check_levels(self, levels: int) -> None:
        if not 1 <= levels <= self.levels:
            raise UserError(f"{self.name} has 1 to {self.levels} levels, not {levels}.")

    def require_semantic(self) -> None:
        if not self.is_semantic:
            raise UserError(
                f"The first level of {self.name} was not trained to be semantic. Give tokenize a --semantic "
                "from fit-semantic, or give run --gin.RunConfig.semantic='@SemanticConfig()'."
            )

    def checked_codes(self, codes: Codes) -> Codes:
        codes = np.asarray(codes)
        if codes.ndim != 2:
            raise UserError(f"Codes must have the shape [frames, levels], not {list(codes.shape)}.")
        self.check_levels(codes.shape[1])
        check_ids(codes, self.codebook_size, "Codes")
        return codes.astype(np.int32)

    def code_vectors(self, levels: int) -> Float[np.ndarray, "levels codes depth"] | None:
        """Vectors that lie close for codes that sound alike, if the codec has them."""
        return self.output_vectors(levels)

    def output_vectors(self, levels: int) -> Float[np.ndarray, "levels codes width"] | None:
        """Vectors whose sum over a frame's levels is the quantizer's output, if the codec has them."""
        return None


class Encoder(Tokenizer):
    width: int
    window_seconds: int = 30  # the most that `features` takes at once

    @abc.abstractmethod
    def features(self, wave: Wave) -> Features:
        """samples // hop frames."""

    def features_batch(self, waves: Sequence[Wave]) -> list[Features]:
        return [self.features(wave) for wave in waves]
