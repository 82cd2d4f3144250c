"""Reads the description of any kind of model."""

from typing import Any

from audiolm_jax.models.soundstorm import SoundStormSpec
from audiolm_jax.models.spec import Spec
from audiolm_jax.models.stage import StageSpec
from audiolm_jax.paths import Location
from audiolm_jax.storage import documents


def read_spec(content: dict[str, Any], origin: Location) -> Spec:
    kind: type[Spec] = SoundStormSpec if content.get("format") == SoundStormSpec.FORMAT else StageSpec
    return documents.from_json(kind, content, origin)
