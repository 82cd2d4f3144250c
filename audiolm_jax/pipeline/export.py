"""Joins three trained stages and their tokenizers into a bundle."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from audiolm_jax import atomic, runtime
from audiolm_jax.errors import UserError
from audiolm_jax.generation.parts import Parts, check_stages, check_tokenizer
from audiolm_jax.layers.weights import with_weights
from audiolm_jax.models.layout import STAGES, STREAMS, StageName, TokenLayout
from audiolm_jax.models.stage import Batch, Stage
from audiolm_jax.pipeline.model_card import model_card
from audiolm_jax.pipeline.train import stored_spec, stored_weights
from audiolm_jax.storage import bundles, checkpoints, documents
from audiolm_jax.tokenizers.registry import load_codec
from audiolm_jax.tokenizers.semantic import load_semantic

log = logging.getLogger(__name__)

TEMPERATURES: dict[StageName, float] = {"semantic": 0.6, "coarse": 0.8, "fine": 0.6}  # the paper's

_logits = jax.jit(Stage.target_logits)


def _by_stage(model_dirs: Sequence[Path]) -> dict[StageName, checkpoints.Checkpoint]:
    found: dict[StageName, checkpoints.Checkpoint] = {}
    for checkpoint in map(checkpoints.find, model_dirs):
        name = stored_spec(checkpoint).tokens.stage
        if name in found:
            raise UserError(
                f"{found[name].path} and {checkpoint.path} are both {name} stages. Give one of each."
            )
        found[name] = checkpoint
    return found


def _random_batch(tokens: TokenLayout) -> Batch:
    rng = np.random.default_rng(0)
    streams = {name: tokens.stream(name) for name in STREAMS[tokens.stage]}
    drawn = {name: rng.integers(s.size, size=(tokens.frames, s.levels)) for name, s in streams.items()}
    return tokens.batch([tokens.example(drawn, 0, tokens.frames)], 1)


def _verify(parts: Parts, expected: Mapping[StageName, np.ndarray]) -> None:
    """Reads every part back, as generation will."""
    _ = parts.codec, parts.semantic_tokenizer
    for name, logits in expected.items():
        if not np.array_equal(_logits(parts.stage(name), _random_batch(parts.specs[name].tokens)), logits):
            raise UserError(
                f"The exported {name} stage does not give its checkpoint's logits, or they are NaN."
            )


def export(
    model_dirs: Sequence[Path],
    out: Path,
    semantic: Path | None = None,
    codec: str | None = None,
    top_k: Sequence[int] = (0, 0, 0),
) -> None:
    """The tokenizers are looked for where they were during training, unless they are given."""
    runtime.enable_compilation_cache()
    atomic.require_vacant(out)
    found = _by_stage(model_dirs)
    specs = {name: stored_spec(checkpoint) for name, checkpoint in found.items()}
    check_stages(specs)
    places, tokens = found["coarse"].description().tokenizers, specs["coarse"].tokens
    for flag, given, place in (
        ("--semantic", semantic, places["semantic"]),
        ("--codec", codec, places["acoustic"]),
    ):
        if not given and Path(place).is_absolute() and not Path(place).is_dir():
            raise UserError(f"The stages' tokenizer is no longer in {place}. Say where it is with {flag}.")

    with atomic.new_folder(out) as draft:
        semantic_tokenizer = load_semantic(semantic or places["semantic"])
        check_tokenizer(semantic_tokenizer, tokens.stream("semantic"))
        acoustic_tokenizer = load_codec(codec or places["acoustic"])
        check_tokenizer(acoustic_tokenizer, tokens.stream("acoustic"))
        semantic_tokenizer.save(draft / bundles.SEMANTIC_TOKENIZER)
        acoustic_tokenizer.save(draft / bundles.CODEC)
        names = semantic_tokenizer.manifest.encoder, acoustic_tokenizer.public_name
        del semantic_tokenizer, acoustic_tokenizer  # the check below reads them again

        stages, logits = {}, {}
        for name, kept in zip(STAGES, top_k, strict=True):
            spec, weights = specs[name], stored_weights(found[name])
            logits[name] = np.asarray(
                _logits(with_weights(Stage.shapes_only(spec), weights), _random_batch(spec.tokens))
            )
            fingerprint = bundles.write_weights(draft, name, jax.device_get(weights))
            sampling = bundles.Sampling(TEMPERATURES[name], kept)
            stages[str(name)] = bundles.BundledStage(
                documents.to_json(spec), found[name].step, fingerprint, sampling
            )
        documents.write(draft / bundles.MANIFEST, bundles.BundleManifest(stages))
        parts = Parts(draft)
        _verify(parts, logits)
        atomic.write_text(draft / bundles.CARD, model_card(parts, *names))
    log.info("Wrote %s.", out)
