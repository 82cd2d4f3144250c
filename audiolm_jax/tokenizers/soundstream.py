"""SoundStream: its networks, and the codec that a trained one is."""

import dataclasses
import math
from typing import Annotated, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int
from pydantic import Field, PositiveInt

from audiolm_jax import limits
from audiolm_jax.layers import quantizers
from audiolm_jax.layers.convolutions import CausalConv, CausalUpsample, History, Signal, elu
from audiolm_jax.layers.draws import Draw
from audiolm_jax.runtime import ComputeType
from audiolm_jax.storage import documents, tensors
from audiolm_jax.storage.pretrained import Pretrained
from audiolm_jax.tokenizers.causal_codec import CausalCodec, Chunk
from audiolm_jax.tokenizers.trained import filled

_DILATIONS, _TAPS = (1, 3, 9), 7
_LOUDNESS = 8  # gives speech about the scale that the layers expect
_UNIT_GAIN = 0.3  # so that a new network is nearly linear, and soon passes the waveform through


@dataclasses.dataclass(frozen=True)
class SoundStreamConfig:
    FORMAT: ClassVar[str] = "soundstream"
    VERSION: ClassVar[int] = 1

    sample_rate: PositiveInt = 16000
    channels: PositiveInt = 32  # of the first block. Each stride doubles them
    strides: Annotated[tuple[PositiveInt, ...], Field(max_length=8)] = (2, 4, 5, 8)
    fold: PositiveInt = 1  # samples that enter side by side, as channels. Above 1, no layer runs at full rate
    width: PositiveInt = 256
    levels: Annotated[PositiveInt, Field(le=limits.LEVELS)] = 12
    codes: Annotated[int, Field(ge=2, le=limits.CODES)] = 1024

    @property
    def hop(self) -> int:
        return self.fold * math.prod(self.strides)


@dataclasses.dataclass(frozen=True)
class _Maker:
    """Outside the residual branches, only the newest taps start above zero.

    The output has no delay, so a path through any older tap would have to be unlearnt.
    """

    draw: Draw
    dtype: ComputeType | None

    def conv(self, taps: int, inputs: int, outputs: int, stride: int = 1) -> CausalConv:
        weight = self.draw((stride, inputs, outputs)) / math.sqrt(stride * inputs)
        weight = jnp.pad(weight, ((taps - stride, 0), (0, 0), (0, 0)))
        return CausalConv(weight, jnp.zeros(outputs), stride, dtype=self.dtype)

    def upsample(self, inputs: int, stride: int) -> CausalUpsample:
        weight = self.draw((stride, inputs, inputs // 2)) / math.sqrt(inputs)
        weight = jnp.pad(weight, ((0, stride), (0, 0), (0, 0)))
        return CausalUpsample(weight, jnp.zeros(inputs // 2), self.dtype)

    def branch(self, taps: int, channels: int, dilation: int = 1, gain: float = 1) -> CausalConv:
        weight = self.draw((taps, channels, channels)) * gain / math.sqrt(taps * channels)
        return CausalConv(weight, jnp.zeros(channels), 1, dilation, self.dtype)


class _Units(nnx.Module):
    def __init__(self, channels: int, make: _Maker) -> None:
        self.wide = nnx.List(make.branch(_TAPS, channels, x) for x in _DILATIONS)
        self.narrow = nnx.List(make.branch(1, channels, gain=_UNIT_GAIN) for _ in _DILATIONS)

    def __call__(self, x: Signal, history: History) -> Signal:
        for wide, narrow in zip(self.wide, self.narrow, strict=True):
            x += narrow(elu(wide(elu(x), history)), history)
        return x


class SoundStreamEncoder(nnx.Module):
    def __init__(self, config: SoundStreamConfig, dtype: ComputeType | None, draw: Draw) -> None:
        make, blocks = (
            _Maker(draw, dtype),
            [(config.channels << at, x) for at, x in enumerate(config.strides)],
        )
        self.first = make.conv(_TAPS, config.fold, config.channels)
        self.units = nnx.List(_Units(channels, make) for channels, _ in blocks)
        self.downs = nnx.List(make.conv(2 * stride, size, 2 * size, stride) for size, stride in blocks)
        self.last = make.conv(3, config.channels << len(blocks), config.width)

    def __call__(self, wave: Float[Array, "batch samples"], history: History) -> Signal:
        x = self.first(_LOUDNESS * wave.reshape(len(wave), -1, self.first.weight.shape[1]), history)
        for units, down in zip(self.units, self.downs, strict=True):
            x = down(elu(units(x, history)), history)
        return self.last(elu(x), history)


class SoundStreamDecoder(nnx.Module):
    def __init__(self, config: SoundStreamConfig, dtype: ComputeType | None, draw: Draw) -> None:
        make, blocks = (
            _Maker(draw, dtype),
            [(config.channels << at, x) for at, x in enumerate(config.strides)],
        )
        self.first = make.conv(_TAPS, config.width, config.channels << len(blocks))
        self.ups = nnx.List(make.upsample(2 * channels, stride) for channels, stride in reversed(blocks))
        self.units = nnx.List(_Units(channels, make) for channels, _ in reversed(blocks))
        self.last = make.conv(_TAPS, config.channels, config.fold)

    def __call__(self, latents: Signal, history: History) -> Float[Array, "batch samples"]:
        x = self.first(latents, history)
        for up, units in zip(self.ups, self.units, strict=True):
            x = units(up(elu(x), history), history)
        return self.last(elu(x), history).reshape(len(x), -1) / _LOUDNESS


class _Network(nnx.Module):
    def __init__(self, config: SoundStreamConfig, draw: Draw) -> None:
        self.encoder = SoundStreamEncoder(config, None, draw)
        self.decoder = SoundStreamDecoder(config, None, draw)
        self.codebooks = nnx.Param(jnp.zeros((config.levels, config.codes, config.width)))

    def encode(
        self, wave: Float[Array, "batch samples"], chunk: Chunk, levels: int
    ) -> Int[Array, "batch frames levels"]:
        return quantizers.residual_codes(self.encoder(wave, chunk.history), self.codebooks[...], levels)

    def decode(self, codes: Int[Array, "batch frames levels"], chunk: Chunk) -> Float[Array, "batch samples"]:
        return self.decoder(quantizers.summed_vectors(codes, self.codebooks[...]), chunk.history)


class SoundStream(CausalCodec):
    def __init__(self, source: Pretrained) -> None:
        config = source.document(SoundStreamConfig)
        self.sample_rate, self.hop = config.sample_rate, config.hop
        self.levels, self.codebook_size = config.levels, config.codes
        network = filled(lambda rngs: _Network(config, rngs.normal), source)
        self._codebooks = np.asarray(network.codebooks[...])
        super().__init__(source, network)
        self.fingerprint = tensors.fingerprint(source.fingerprint, documents.to_json(config))

    def output_vectors(self, levels: int) -> np.ndarray:
        return self._codebooks[:levels]
