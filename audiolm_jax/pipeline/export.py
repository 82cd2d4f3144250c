"""Joins trained stages and their tokenizers into a bundle. A tokenizer in training is exported alone."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from audiolm_jax import atomic, runtime
from audiolm_jax.errors import UserError
from audiolm_jax.generation import sampling
from audiolm_jax.generation.parts import Parts, check_tokenizer, layouts_of, tokenizers_of
from audiolm_jax.generation.routes import check_stages
from audiolm_jax.models.layout import STAGES, StageName, TokenLayout
from audiolm_jax.models.spec import Batch
from audiolm_jax.models.stored import is_tokenizer
from audiolm_jax.paths import AnyPath, Location, location
from audiolm_jax.pipeline import paper
from audiolm_jax.pipeline.model_card import model_card
from audiolm_jax.pipeline.pretrain import export_tokenizer
from audiolm_jax.pipeline.train import stored_spec
from audiolm_jax.storage import bundles, checkpoints, documents
from audiolm_jax.storage.pretrained import is_folder
from audiolm_jax.storage.records import Stream, StreamName
from audiolm_jax.tokenizers.interfaces import Tokenizer
from audiolm_jax.tokenizers.registry import load_codec
from audiolm_jax.tokenizers.semantic import load_semantic

log = logging.getLogger(__name__)

_TOKENIZERS: dict[StreamName, tuple[str, str, Callable[[AnyPath], Tokenizer]]] = {  # flag, folder, loader
    "semantic": ("--semantic", bundles.SEMANTIC_TOKENIZER, load_semantic),
    "acoustic": ("--codec", bundles.CODEC, load_codec),
}

_logits = jax.jit(lambda model, batch: model.target_logits(batch))


def _by_stage(model_dirs: Sequence[Location], step: int | None) -> dict[StageName, checkpoints.Checkpoint]:
    found: dict[StageName, checkpoints.Checkpoint] = {}
    for checkpoint in (checkpoints.find(folder, step, checkpoints.best) for folder in model_dirs):
        name = stored_spec(checkpoint).tokens.stage
        if name in found:
            raise UserError(
                f"{found[name].path} and {checkpoint.path} are both {name} stages. Give one of each."
            )
        if not checkpoint.description().tokenizers:
            raise UserError(
                f"{checkpoint.path} was trained with no RECORDS_DIR, so it has no tokenizer to export."
            )
        found[name] = checkpoint
    return {name: found[name] for name in STAGES if name in found}


def _copy_tokenizer(name: StreamName, stream: Stream, given: AnyPath | None, place: str, draft: Path) -> str:
    """Returns the name that the model card gives it."""
    flag, folder, load = _TOKENIZERS[name]
    if not given and is_folder(place) and not location(place).is_dir():
        raise UserError(f"The stages' tokenizer is no longer in {place}. Say where it is with {flag}.")
    tokenizer = load(given or place)
    check_tokenizer(tokenizer, stream)
    tokenizer.save(draft / folder)
    return tokenizer.public_name


def _random_batch(tokens: TokenLayout) -> Batch:
    rng = np.random.default_rng(0)
    drawn = {name: rng.integers(s.size, size=(tokens.frames, s.levels)) for name, s in tokens.streams.items()}
    return tokens.batch([tokens.example(drawn, 0, tokens.frames)], 1)


def _verify(parts: Parts, expected: Mapping[StageName, np.ndarray]) -> None:
    """Reads every part back, as generation will."""
    for stream in tokenizers_of(parts.specs):
        _ = parts.codec if stream == "acoustic" else parts.semantic_tokenizer
    for name, logits in expected.items():
        if not np.array_equal(_logits(parts.stage(name), _random_batch(parts.specs[name].tokens)), logits):
            raise UserError(
                f"The exported {name} stage does not give its checkpoint's logits, or they are NaN."
            )


def export(
    model_dirs: Sequence[Location],
    out: Location,
    semantic: AnyPath | None = None,
    codec: AnyPath | None = None,
    step: int | None = None,
    replace: bool = False,
) -> None:
    """The tokenizers are looked for where they were during training, unless they are given."""
    runtime.enable_compilation_cache()
    if not replace:
        atomic.require_vacant(out)
    first = checkpoints.find(model_dirs[0], step)
    if is_tokenizer(first.description().model) and len(model_dirs) == 1:
        if semantic or codec:
            raise UserError(f"{first.path} is of a tokenizer, so it takes no --semantic or --codec.")
        export_tokenizer(first, out)
        return
    found = _by_stage(model_dirs, step)
    specs = {name: stored_spec(checkpoint) for name, checkpoint in found.items()}
    check_stages(layouts_of(specs))
    places = {
        name: x for checkpoint in found.values() for name, x in checkpoint.description().tokenizers.items()
    }
    given = {"semantic": semantic, "acoustic": codec}

    with atomic.new_folder(out, replace) as draft:
        names = {
            name: _copy_tokenizer(name, stream, given[name], places.get(name) or places["semantic"], draft)
            for name, stream in tokenizers_of(specs).items()
        }
        stages, logits = {}, {}
        for name, checkpoint in found.items():
            spec, weights = specs[name], checkpoint.read("weights")
            logits[name] = np.asarray(_logits(spec.with_weights(weights), _random_batch(spec.tokens)))
            fingerprint = bundles.write_weights(draft, name, weights)
            departures = paper.departures(
                spec, checkpoint.description().training["batch_size"], checkpoint.step
            )
            stages[str(name)] = bundles.BundledStage(
                documents.to_json(spec), checkpoint.step, fingerprint, sampling.usual(spec), departures
            )
        bundles.write_manifest(draft, stages)
        parts = Parts(draft)
        _verify(parts, logits)
        atomic.write_text(draft / bundles.CARD, model_card(parts, names))
    log.info("Wrote %s: %s.", out, ", ".join(f"{name} at step {x.step}" for name, x in found.items()))
