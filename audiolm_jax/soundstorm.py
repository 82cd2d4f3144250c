"""The flat SoundStorm on arrays of codes: build or load it, refine once, or run the whole loop."""

from fractions import Fraction
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Bool, Float, Int
from pydantic import NonNegativeInt

from audiolm_jax import runtime
from audiolm_jax.errors import UserError, validated
from audiolm_jax.generation import masked_decoding, sampling, windows
from audiolm_jax.generation.cascade import decoder_of, for_decoding
from audiolm_jax.generation.masked_decoding import Network
from audiolm_jax.generation.parts import Parts
from audiolm_jax.layers.linear import jit_for_decoding
from audiolm_jax.models.layout import TokenLayout
from audiolm_jax.models.soundstorm import MASK, Canvas, Passes, SoundStorm, SoundStormSpec
from audiolm_jax.paths import AnyPath, location
from audiolm_jax.storage.bundles import Sampling
from audiolm_jax.storage.records import Stream

__all__ = ["build", "generate", "load", "logits", "output_size", "refine"]

Tokens = Int[np.ndarray, "batch codebooks frames"]  # or flattened to [batch, codebooks * frames]
Mask = Bool[np.ndarray, "batch codebooks frames"]  # of the same shape, and true where a token is hidden

_logits = jax.jit(lambda model, canvas: model.logits(model.tables(), canvas, jax.numpy.array(0)))


def build(
    *,
    codebooks: int = 8,
    codebook_size: int = 1024,
    width: int = 512,
    layers: int = 12,
    heads: int = 8,
    kernel: int = 31,
    dropout: float = 0.1,
    steps: int = 16,
    window: int = 750,
    dtype: runtime.ComputeType | None = None,
    seed: int = 0,
) -> SoundStorm:
    """A Flax NNX module with random weights. It takes up to `window` frames at once."""
    if codebooks < 2 or codebook_size < 1:
        raise UserError("The model takes at least 2 codebooks of at least 1 code: the first is given.")
    codec = Stream(Fraction(1), codebooks, codebook_size, "")  # with no tokenizer, the rate is a placeholder
    network = {
        "layers": layers,
        "width": width,
        "heads": heads,
        "mlp_width": 4 * width,
        "dropout_rate": dropout,
    }
    fields = {
        "tokens": TokenLayout("soundstorm", "aligned", None, codec, 1, window),
        "network": network,
        "dtype": dtype or runtime.fastest_compute_type(),
        "flat": True,
        "kernel": kernel,
        "passes": (steps,),
    }
    spec = validated("model", SoundStormSpec, fields)
    return jax.jit(lambda key: spec.build(nnx.Rngs(key)))(jax.random.key(seed))


def load(bundle: AnyPath) -> SoundStorm:
    """The model that was trained from `models/soundstorm_flat.gin` and exported there."""
    runtime.enable_compilation_cache()
    parts = Parts(location(bundle))
    spec = parts.specs.get("soundstorm")
    if not (isinstance(spec, SoundStormSpec) and spec.flat and spec.tokens.coarse_levels == 1):
        raise UserError(f"{bundle} holds no flat SoundStorm that is given codebook 0. Use audiolm_jax.load.")
    return parts.stage("soundstorm")


def output_size(model: SoundStorm) -> int:
    """Logits at each position: one for each code, and none for the mask."""
    return model.spec.tokens.target.size


def _by_codebook(model: SoundStorm, name: str, x: Any) -> np.ndarray:
    x, codebooks, window = np.asarray(x), model.spec.rows, model.spec.tokens.frames
    if not x.size or not (x.shape[1:-1] == (codebooks,) or (x.ndim == 2 and x.shape[1] % codebooks == 0)):
        raise UserError(
            f"{name} must be [batch, {codebooks}, frames] or [batch, {codebooks} * frames], not {x.shape}."
        )
    x = x.reshape(len(x), codebooks, -1)
    if x.shape[-1] > window:
        raise UserError(
            f"{name} has {x.shape[-1]} frames, and the model takes {window} at once. Use generate."
        )
    return x


def _canvas(model: SoundStorm, tokens: Tokens, mask: Mask) -> Canvas:
    """Padded as the loop would pad it."""
    layout = model.spec.tokens
    tokens, mask = _by_codebook(model, "tokens", tokens), _by_codebook(model, "mask", mask)
    if mask.shape != tokens.shape or mask.dtype != bool or mask[:, 0].any():
        raise UserError("mask must be booleans in the shape of tokens, and hide nothing of codebook 0.")
    assert layout.source is not None
    shown, frames = np.where(mask, 0, tokens).mT, tokens.shape[-1]
    source, target = (ids.ids(shown[..., ids.columns]).mT for ids in (layout.source, layout.target))
    parts = source, np.where(mask[:, 1:], MASK, target)[:, None], np.ones((len(tokens), frames), bool)
    padding = masked_decoding.bucket(frames, layout.frames) - frames
    return Canvas._make(np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)]) for x in parts)


def logits(model: SoundStorm, tokens: Tokens, mask: Mask) -> Float[np.ndarray, "batch positions output_size"]:
    """For codebook 1's frames, then codebook 2's, and so on. Tokens under the mask are ignored."""
    canvas = _canvas(model, tokens, mask)
    found = np.asarray(_logits(for_decoding(model), canvas))[:, :, : canvas.valid[0].sum()]
    return found.reshape(len(found), -1, output_size(model))


def _settings(model: SoundStorm, steps: int | None, temperature: float) -> sampling.Settings:
    passes = model.spec.passes if steps is None else validated("steps", Passes, [steps])
    checked = validated("sampling", Sampling, {"temperature": temperature})
    return sampling.Settings(**vars(checked), passes=passes)


def _seeds(seed: int, rows: int) -> list[tuple[int, int]]:
    return [(validated("seed", NonNegativeInt, seed), row) for row in range(rows)]


def refine(
    model: SoundStorm,
    tokens: Tokens,
    mask: Mask,
    step: int,
    *,
    steps: int | None = None,
    first_mask: Mask | None = None,
    temperature: float = 1.0,
    seed: int = 0,
) -> tuple[Tokens, Mask]:
    """Step `step` of `steps`, from 0: fixes the surest hidden tokens, and returns new tokens and mask.

    It leaves hidden a share cos(pi / 2 * (step + 1) / steps) of `first_mask`, the mask before step 0. By
    default that is all of the codebooks after the first.
    """
    canvas, settings = _canvas(model, tokens, mask), _settings(model, steps, temperature)
    (steps,), before = settings.passes, _by_codebook(model, "tokens", tokens)
    if step not in range(steps):
        raise UserError(f"step must be from 0 to {steps - 1}, not {step}.")
    first = np.ones(np.shape(mask), bool) if first_mask is None else np.asarray(first_mask)
    if first.shape != np.shape(mask):
        raise UserError("first_mask must have the shape of mask.")
    rows, _, frames = before.shape
    counts = first.reshape(before.shape)[:, 1:].sum((1, 2))
    keys = windows.draw_keys(list(map(np.random.default_rng, _seeds(seed, rows))))
    network, settings = masked_decoding.prepared(for_decoding(model)), settings._replace(passes=())
    one_pass, ids = jit_for_decoding(Network.refine), np.zeros_like(before[:, 1:], int)
    for _, part in masked_decoding.batches(model.spec, [frames] * rows):  # as the loop splits them
        own = Canvas._make(x[np.array(part)] for x in canvas)
        refined = one_pass(network, own, 0, step, steps, counts[part], keys[part], settings)
        ids[part] = np.asarray(refined.ids)[:, 0, :, :frames]
    new = np.where(ids == MASK, before[:, 1:], model.spec.tokens.target.codes(ids))
    hidden = np.pad(ids == MASK, ((0, 0), (1, 0), (0, 0)))
    return np.hstack([before[:, :1], new]).reshape(np.shape(tokens)), hidden.reshape(np.shape(mask))


def generate(
    model: SoundStorm,
    first_codebook: Int[np.ndarray, "batch frames"],
    *,
    steps: int | None = None,
    temperature: float = 1.0,
    seed: int = 0,
) -> Tokens:
    """All codebooks, the given one first. Past the model's window, it goes on in overlapping ones."""
    given, layout = np.asarray(first_codebook), model.spec.tokens
    if given.ndim != 2 or not given.size:
        raise UserError(f"first_codebook must be [batch, frames], not {given.shape}.")
    settings, nothing = _settings(model, steps, temperature), np.zeros((0, layout.target.levels), np.int32)
    plans = [windows.aligned_plan(layout, row[:, None], nothing, len(row)) for row in given]
    new = windows.complete(decoder_of(model), plans, _seeds(seed, len(given)), settings)
    return np.hstack([given[:, None], np.stack(new).mT])
