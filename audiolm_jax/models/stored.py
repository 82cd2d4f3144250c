"""Reads the description of any kind of model."""

from typing import Any

from audiolm_jax.errors import UserError
from audiolm_jax.models.pretraining import Pretraining
from audiolm_jax.models.semantic_decoder import SemanticDecoderTraining
from audiolm_jax.models.soundstorm import SoundStormSpec
from audiolm_jax.models.soundstream import SoundStreamTraining
from audiolm_jax.models.spec import Spec
from audiolm_jax.models.stage import StageSpec
from audiolm_jax.models.w2v_bert import W2vBertTraining
from audiolm_jax.paths import Location
from audiolm_jax.storage import documents

SPECS: dict[str, type[Spec]] = {kind.FORMAT: kind for kind in (StageSpec, SoundStormSpec)}  # users may add
_PRETRAINING: dict[str | None, type[Pretraining]] = {
    kind.FORMAT: kind for kind in (SoundStreamTraining, SemanticDecoderTraining, W2vBertTraining)
}


def is_tokenizer(content: dict[str, Any]) -> bool:
    return str(content.get("format")) in _PRETRAINING


def read_spec(content: dict[str, Any], origin: Location) -> Spec:
    if is_tokenizer(content):
        raise UserError(f"{origin} is of a tokenizer, not of a stage. Give it a folder of its own.")
    if (kind := SPECS.get(str(content.get("format")))) is None:
        raise UserError(
            f"{origin} is of an unknown kind, {content.get('format')!r}. Give its --import_module."
        )
    return documents.from_json(kind, content, origin)


def read_pretraining(content: dict[str, Any], origin: Location) -> Pretraining:
    if not is_tokenizer(content):
        raise UserError(f"{origin} is not of a tokenizer. Choose another directory.")
    return documents.from_json(_PRETRAINING[content["format"]], content, origin)
