"""The Mimi codec."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from audiolm_jax import limits
from audiolm_jax.layers import quantizers
from audiolm_jax.layers.convolutions import Signal
from audiolm_jax.layers.windowed_transformer import WindowedBlock
from audiolm_jax.storage.pretrained import Pretrained
from audiolm_jax.tokenizers.causal_codec import CausalCodec, Chunk
from audiolm_jax.tokenizers.seanet import Edges, SeanetDecoder, SeanetEncoder, stored_conv
from audiolm_jax.tokenizers.torch_layers import TorchLayers

_LATENT_STRIDE = 2  # the Transformers run at twice the frame rate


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
            window=source.setting("sliding_window", most=limits.WINDOW),
            rotary_base=base,
        )

    return nnx.List(block(layers.under(f"layers.{i}")) for i in range(source.setting("num_hidden_layers")))


class _ProjectedQuantizer(nnx.Module):
    """Residual quantization in a narrower space. Mimi has two, side by side: for level 0 and the rest."""

    def __init__(self, layers: TorchLayers, levels: int) -> None:
        books = [layers.under(f"layers.{level}.codebook") for level in range(levels)]
        vectors = [b.tensor("embed_sum") / b.tensor("cluster_usage").clip(min=1e-5)[:, None] for b in books]
        self.codebooks = nnx.Param(jnp.asarray(np.stack(vectors)))
        self.narrow = layers.linear("input_proj", bias=False)
        self.widen = layers.linear("output_proj", bias=False)

    def encode(self, latents: Signal, levels: int) -> Int[Array, "batch frames levels"]:
        return quantizers.residual_codes(self.narrow(latents), self.codebooks[...], levels)

    def decode(self, codes: Int[Array, "batch frames levels"]) -> Signal:
        return self.widen(quantizers.summed_vectors(codes, self.codebooks[...]))


class _Network(nnx.Module):
    def __init__(self, layers: TorchLayers, strides: list[int], levels: int) -> None:
        self.encoder = SeanetEncoder(layers.under("encoder.layers"), strides)
        self.encoder_blocks = _transformer(layers.under("encoder_transformer"))
        self.downsample = stored_conv(layers, "downsample", _LATENT_STRIDE, bias=False)
        self.first_level = _ProjectedQuantizer(
            layers.under("quantizer.semantic_residual_vector_quantizer"), 1
        )
        self.other_levels = _ProjectedQuantizer(
            layers.under("quantizer.acoustic_residual_vector_quantizer"), levels - 1
        )
        self.upsample = nnx.Param(jnp.asarray(layers.tensor("upsample.conv.weight")[:, 0].T))
        self.decoder_blocks = _transformer(layers.under("decoder_transformer"))
        self.decoder = SeanetDecoder(layers.under("decoder.layers"), len(strides))

    def encode(
        self, wave: Float[Array, "batch samples"], chunk: Chunk, levels: int
    ) -> Int[Array, "batch frames levels"]:
        edges = Edges(chunk.history, chunk.valid, chunk.elapsed == 0, "constant")
        x = self.encoder(wave, edges)
        for block in self.encoder_blocks:
            x = block(x, chunk.history, chunk.elapsed * _LATENT_STRIDE)
        # The downsampling alone pads with copies of the signal's ends.
        x = chunk.history.prepend(x, _LATENT_STRIDE)
        first_real = jnp.where(chunk.elapsed == 0, _LATENT_STRIDE, 0)
        source = jnp.clip(jnp.arange(x.shape[1]), first_real, edges.valid[:, None] + _LATENT_STRIDE - 1)
        x = self.downsample.unpadded(jnp.take_along_axis(x, source[..., None], axis=1))
        return jnp.concatenate([self.first_level.encode(x, 1), self.other_levels.encode(x, levels - 1)], -1)

    def decode(self, codes: Int[Array, "batch frames levels"], chunk: Chunk) -> Float[Array, "batch samples"]:
        latents = self.first_level.decode(codes[..., :1]) + self.other_levels.decode(codes[..., 1:])
        batch, _, width = latents.shape
        x, taps = chunk.history.prepend(latents, 1)[:, :, None], self.upsample[...]
        x = (x[:, 1:] * taps[:_LATENT_STRIDE] + x[:, :-1] * taps[_LATENT_STRIDE:]).reshape(batch, -1, width)
        for block in self.decoder_blocks:
            x = block(x, chunk.history, chunk.elapsed * _LATENT_STRIDE)
        return self.decoder(
            x, Edges(chunk.history, chunk.valid * _LATENT_STRIDE, chunk.elapsed == 0, "constant")
        )


class Mimi(CausalCodec):
    caveats = ("Mimi's first level is trained to be semantic, so its codes are not purely acoustic",)
    is_semantic = True

    def __init__(self, source: Pretrained) -> None:
        source.require(
            audio_channels=1,
            use_causal_conv=True,
            use_conv_shortcut=False,
            pad_mode="constant",
            trim_right_ratio=1.0,
            num_residual_layers=1,
            num_semantic_quantizers=1,
            hidden_act="gelu",
            attention_bias=False,
            num_key_value_heads=source.setting("num_attention_heads"),
            upsample_groups=source.setting("hidden_size"),
        )
        strides = source.setting("upsampling_ratios")[::-1]
        self.sample_rate, self.hop = source.setting("sampling_rate"), math.prod(strides) * _LATENT_STRIDE
        self.levels, self.codebook_size = (
            source.setting("num_quantizers", 32),
            source.setting("codebook_size"),
        )
        network = _Network(TorchLayers(source, "", source.setting("norm_eps")), strides, self.levels)
        self._quantizers = network.first_level, network.other_levels
        super().__init__(source, network)

    def code_vectors(self, levels: int) -> np.ndarray:
        return np.concatenate([part.codebooks[...] for part in self._quantizers])[:levels]

    def output_vectors(self, levels: int) -> np.ndarray:
        return np.concatenate([part.widen(part.codebooks[:levels]) for part in self._quantizers])[:levels]
