"""The folders of tokenizers that this project trained. They are laid out like those of the hub."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from flax import nnx

from audiolm_jax.layers.weights import template_of, weights_of, with_stored_weights
from audiolm_jax.storage import documents, pretrained
from audiolm_jax.storage.pretrained import Pretrained


def write(folder: Path, config: documents.Document, weights: Mapping[str, Any]) -> None:
    pretrained.write(folder, {"model_type": config.FORMAT, **documents.to_json(config)}, weights)


def filled[M: nnx.Module](build: Callable[[nnx.Rngs], M], source: Pretrained, prefix: str = "") -> M:
    """What `build` makes, with the stored weights."""
    template = template_of(build)
    weights = {name: jnp.asarray(source.tensor(prefix + name)) for name in weights_of(template)}
    return with_stored_weights(template, weights, f"{source.name}/{pretrained.CONFIG}")
