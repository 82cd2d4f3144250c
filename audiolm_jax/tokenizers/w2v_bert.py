"""w2v-BERT 2.0, cut at one layer."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from audiolm_jax import runtime
from audiolm_jax.audio import Wave, as_wave
from audiolm_jax.errors import UserError
from audiolm_jax.layers import conformer
from audiolm_jax.layers.linear import Linear
from audiolm_jax.layers.norms import LayerNorm
from audiolm_jax.storage import tensors
from audiolm_jax.storage.pretrained import Pretrained
from audiolm_jax.tokenizers import filterbank
from audiolm_jax.tokenizers.interfaces import Encoder, Features
from audiolm_jax.tokenizers.torch_layers import TorchLayers

_BUCKET = 64  # frames: clips are padded to a multiple of this, and each multiple compiles once
_CPU_BATCH, _ACCELERATOR_BATCH = 128, 4096  # frames; one clip of a few seconds already fills a CPU


def _block(layers: TorchLayers, left: int) -> conformer.ConformerBlock:
    def feed_forward(name: str) -> conformer.FeedForward:
        return conformer.FeedForward(
            norm=layers.norm(f"{name}_layer_norm"),
            up=layers.linear(f"{name}.intermediate_dense"),
            down=layers.linear(f"{name}.output_dense"),
        )

    attention, convolution = layers.under("self_attn"), layers.under("conv_module")
    return conformer.ConformerBlock(
        first=feed_forward("ffn1"),
        attention=conformer.RelativeKeyAttention(
            norm=layers.norm("self_attn_layer_norm"),
            query=attention.linear("linear_q"),
            key=attention.linear("linear_k"),
            value=attention.linear("linear_v"),
            out=attention.linear("linear_out"),
            distance_keys=attention.parameter("distance_embedding.weight"),
            left=left,
        ),
        convolution=conformer.ConvolutionModule(
            norm=convolution.norm("layer_norm"),
            gate=convolution.linear("pointwise_conv1", bias=False),
            taps=nnx.Param(jnp.asarray(convolution.tensor("depthwise_conv.weight")[:, 0].T)),
            inner_norm=convolution.norm("depthwise_layer_norm"),
            out=convolution.linear("pointwise_conv2", bias=False),
        ),
        second=feed_forward("ffn2"),
        norm=layers.norm("final_layer_norm"),
    )


@jax.jit
def _embed(norm: LayerNorm, projection: Linear, inputs: Array) -> Array:
    return projection(norm(inputs))


# One block, compiled once and called for every layer: a scan would copy each layer's weights on CPUs.
_run_block = jax.jit(conformer.ConformerBlock.__call__)


def _batches(lengths: Sequence[int]) -> Iterator[tuple[int, int, list[int]]]:
    """The rows and frames of each batch, with the clips that go into it.

    A clip's own length alone decides that shape. Another shape sums in another order, and in bfloat16
    that is enough to change tokens.
    """
    buckets = collections.defaultdict(list)
    for index, length in enumerate(lengths):
        buckets[length + -length % _BUCKET].append(index)
    for frames, indices in buckets.items():
        rows = max(1, (_CPU_BATCH if runtime.on_cpu() else _ACCELERATOR_BATCH) // frames)
        for start in range(0, len(indices), rows):
            yield rows, frames, indices[start : start + rows]


class W2vBert(Encoder):
    """`layer` counts as transformers' `hidden_states` do: 0 is the input of the first block."""

    sample_rate, hop = filterbank.SAMPLE_RATE, filterbank.HOP

    def __init__(self, source: Pretrained, layer: int, dtype: runtime.ComputeType) -> None:
        source.require(
            position_embeddings_type="relative_key",
            hidden_act="swish",
            feature_projection_input_dim=filterbank.WIDTH,
        )
        depth = source.config["num_hidden_layers"]
        if not 0 <= layer <= depth:
            raise UserError(f"{source.name} has layers 0 to {depth}, so it has no layer {layer}.")
        layers = TorchLayers(source, "", source.setting("layer_norm_eps"), dtype)
        left = source.setting("left_max_position_embeddings")
        self._norm = layers.norm("feature_projection.layer_norm")
        self._projection = layers.linear("feature_projection.projection")
        self._blocks = [_block(layers.under(f"encoder.layers.{index}"), left) for index in range(layer)]
        self._source = source
        self.name, self.width = source.name, source.setting("hidden_size")
        self.fingerprint = tensors.fingerprint(source.fingerprint, dtype)

    def save(self, folder: Path) -> None:
        self._source.save(folder, num_hidden_layers=len(self._blocks))

    def features(self, wave: Wave) -> Features:
        return self.features_batch([wave])[0]

    def features_batch(self, waves: Sequence[Wave]) -> list[Features]:
        inputs = [filterbank.stacked_filterbanks(self._checked(wave)) for wave in waves]
        outputs: dict[int, Features] = {}
        for rows, frames, indices in _batches([len(clip) for clip in inputs]):
            batch, valid = (
                np.zeros((rows, frames, filterbank.WIDTH), np.float32),
                np.zeros((rows, frames), bool),
            )
            for row, index in enumerate(indices):
                batch[row, : len(inputs[index])], valid[row, : len(inputs[index])] = inputs[index], True
            x = _embed(self._norm, self._projection, batch)
            for block in self._blocks:
                x = _run_block(block, x, valid)
            result = np.asarray(x)
            outputs |= {index: result[row, valid[row]] for row, index in enumerate(indices)}
        return [outputs[index] for index in range(len(waves))]

    def _checked(self, wave: Wave) -> Wave:
        wave = as_wave(wave)
        if not self.hop <= len(wave) <= self.window_seconds * self.sample_rate:
            raise UserError(
                f"The encoder takes {1 / self.frame_rate:g} to {self.window_seconds} s of audio at "
                f"{self.sample_rate} Hz, not {len(wave) / self.sample_rate:g} s. Cut longer audio up."
            )
        return wave
