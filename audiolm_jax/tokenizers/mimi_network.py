"""Mimi's encoder and decoder, each over one chunk of a signal."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from audiolm_jax.layers import quantizers
from audiolm_jax.layers.convolutions import CausalConv, CausalUpsample, History, Signal
from audiolm_jax.layers.windowed_transformer import WindowedBlock
from audiolm_jax.tokenizers.torch_layers import TorchLayers

LATENT_STRIDE = 2  # the Transformers run at twice the frame rate


def _conv(layers: TorchLayers, name: str, stride: int = 1, bias: bool = True) -> CausalConv:
    weight = jnp.asarray(layers.tensor(f"{name}.conv.weight").T)
    return CausalConv(weight, layers.array(f"{name}.conv.bias") if bias else None, stride)


def _transformer(layers: TorchLayers) -> nnx.List:
    source = layers.source
    # transformers 5 moved the base into `rope_parameters`.
    base = source.setting("rope_theta", (source.config.get("rope_parameters") or {}).get("rope_theta"))

    def block(layer: TorchLayers) -> WindowedBlock:
        return WindowedBlock(
            attention_norm=layer.norm("input_layernorm"),
            query=layer.linear("self_attn.q_proj", bias=False),
            key=layer.linear("self_attn.k_proj", bias=False),
            value=layer.linear("self_attn.v_proj", bias=False),
            out=layer.linear("self_attn.o_proj", bias=False),
            attention_scale=layer.parameter("self_attn_layer_scale.scale"),
            mlp_norm=layer.norm("post_attention_layernorm"),
            up=layer.linear("mlp.fc1", bias=False),
            down=layer.linear("mlp.fc2", bias=False),
            mlp_scale=layer.parameter("mlp_layer_scale.scale"),
            heads=source.setting("num_attention_heads"),
            window=source.setting("sliding_window"),
            rotary_base=base,
        )

    return nnx.List(block(layers.under(f"layers.{i}")) for i in range(source.setting("num_hidden_layers")))


class ResidualUnit(nnx.Module):
    def __init__(self, layers: TorchLayers) -> None:
        self.first, self.second = _conv(layers, "block.1"), _conv(layers, "block.3")

    def __call__(self, x: Signal, history: History) -> Signal:
        return x + self.second(jax.nn.elu(self.first(jax.nn.elu(x), history)), history)


class MimiEncoder(nnx.Module):
    def __init__(self, layers: TorchLayers) -> None:
        strides = layers.source.setting("upsampling_ratios")[::-1]
        stack = layers.under("encoder.layers")
        self.first = _conv(stack, "0")
        self.units = nnx.List(ResidualUnit(stack.under(f"{3 * i + 1}")) for i in range(len(strides)))
        self.strided = nnx.List(_conv(stack, f"{3 * i + 3}", stride) for i, stride in enumerate(strides))
        self.last = _conv(stack, f"{3 * len(strides) + 2}")
        self.blocks = _transformer(layers.under("encoder_transformer"))
        self.downsample = _conv(layers, "downsample", LATENT_STRIDE, bias=False)

    def __call__(
        self,
        wave: Float[Array, "batch samples"],
        valid: Int[Array, "batch"],
        history: History,
        elapsed: Array,
    ) -> Signal:
        """`valid` counts each row's real samples in this chunk, and `elapsed` the frames before it.

        The reference completes a last, partial frame at each stride, not in the waveform: with zeros in
        the convolutions and with copies of the edge in the downsampling.
        """
        x = self.first(wave[..., None], history)
        for unit, conv in zip(self.units, self.strided, strict=True):
            real = jnp.arange(x.shape[1]) < valid[:, None]
            x = conv(jnp.where(real[..., None], jax.nn.elu(unit(x, history)), 0), history)
            valid = -(-valid // conv.stride)
        x = self.last(jax.nn.elu(x), history)
        for block in self.blocks:
            x = block(x, history, elapsed * LATENT_STRIDE)
        x = history.prepend(x, LATENT_STRIDE)
        first_real = jnp.where(elapsed == 0, LATENT_STRIDE, 0)
        source = jnp.clip(jnp.arange(x.shape[1]), first_real, valid[:, None] + LATENT_STRIDE - 1)
        return self.downsample.unpadded(jnp.take_along_axis(x, source[..., None], axis=1))


class MimiDecoder(nnx.Module):
    def __init__(self, layers: TorchLayers) -> None:
        stages = range(len(layers.source.setting("upsampling_ratios")))
        stack = layers.under("decoder.layers")
        self.upsample = nnx.Param(jnp.asarray(layers.tensor("upsample.conv.weight")[:, 0].T))
        self.blocks = _transformer(layers.under("decoder_transformer"))
        self.first = _conv(stack, "0")
        self.transposed = nnx.List(
            CausalUpsample(
                jnp.asarray(stack.tensor(f"{3 * i + 2}.conv.weight").transpose(2, 0, 1)),
                stack.array(f"{3 * i + 2}.conv.bias"),
            )
            for i in stages
        )
        self.units = nnx.List(ResidualUnit(stack.under(f"{3 * i + 3}")) for i in stages)
        self.last = _conv(stack, f"{3 * len(stages) + 2}")

    def __call__(self, latents: Signal, history: History, elapsed: Array) -> Float[Array, "batch samples"]:
        batch, _, width = latents.shape
        x, taps = history.prepend(latents, 1)[:, :, None], self.upsample[...]
        x = (x[:, 1:] * taps[:LATENT_STRIDE] + x[:, :-1] * taps[LATENT_STRIDE:]).reshape(batch, -1, width)
        for block in self.blocks:
            x = block(x, history, elapsed * LATENT_STRIDE)
        x = self.first(x, history)
        for upsample, unit in zip(self.transposed, self.units, strict=True):
            x = unit(upsample(jax.nn.elu(x), history), history)
        return self.last(jax.nn.elu(x), history)[..., 0]


class ProjectedQuantizer(nnx.Module):
    """Residual quantization in a narrower space. Mimi has two, side by side: for level 0 and the rest."""

    def __init__(self, layers: TorchLayers, levels: int) -> None:
        books = [layers.under(f"layers.{level}.codebook") for level in range(levels)]
        vectors = [b.tensor("embed_sum") / b.tensor("cluster_usage").clip(min=1e-5)[:, None] for b in books]
        self.codebooks = nnx.Param(jnp.asarray(np.stack(vectors)))
        self.narrow = layers.linear("input_proj", bias=False)
        self.widen = layers.linear("output_proj", bias=False)

    def encode(self, latents: Signal, levels: int) -> Int[Array, "batch frames levels"]:
        return quantizers.residual_codes(self.narrow(latents), self.codebooks[:levels])

    def decode(self, codes: Int[Array, "batch frames levels"]) -> Signal:
        return self.widen(quantizers.summed_vectors(codes, self.codebooks[...]))
