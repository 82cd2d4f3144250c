"""The stages and tokenizers of a bundle."""

import functools
from collections.abc import Mapping
from typing import Any

from audiolm_jax.errors import UserError
from audiolm_jax.generation.routes import Layouts, check_stages
from audiolm_jax.layers.weights import with_stored_weights
from audiolm_jax.models.layout import STAGES, StageName
from audiolm_jax.models.spec import Spec
from audiolm_jax.models.stored import read_spec
from audiolm_jax.paths import Location, resolved
from audiolm_jax.storage import bundles
from audiolm_jax.storage.records import Stream, StreamName
from audiolm_jax.tokenizers.interfaces import Codec, Tokenizer
from audiolm_jax.tokenizers.registry import load_codec
from audiolm_jax.tokenizers.semantic import SemanticTokenizer, load_semantic


def layouts_of(specs: Mapping[StageName, Spec]) -> Layouts:
    return {name: spec.tokens for name, spec in specs.items()}


def streams_of(specs: Mapping[StageName, Spec]) -> dict[StreamName, Stream]:
    return {name: stream for spec in specs.values() for name, stream in spec.tokens.streams.items()}


def tokenizers_of(specs: Mapping[StageName, Spec]) -> dict[StreamName, Stream]:
    """Those that a bundle holds, each with a stream that it gives."""
    return {"acoustic" if x.of_codec else name: x for name, x in streams_of(specs).items()}


def check_tokenizer(tokenizer: Tokenizer, stream: Stream) -> None:
    if tokenizer.fingerprint != stream.fingerprint:
        raise UserError(
            f"{tokenizer.name} is not the tokenizer that the stages were trained on: its fingerprint is "
            f"{tokenizer.fingerprint}, not {stream.fingerprint}."
        )


class Parts:
    """Each is read when it is first needed: unconditional generation never reads the encoder."""

    def __init__(self, root: Location) -> None:
        self._root, path = root, root / bundles.MANIFEST
        self.manifest = bundles.read_manifest(root)
        stages = self.manifest.stages
        self.specs = {name: read_spec(stages[name].model, path) for name in STAGES if name in stages}
        if not self.specs or any(spec.tokens.stage != name for name, spec in self.specs.items()):
            raise UserError(f"{path} is damaged (its stages are not those that it names).")
        check_stages(layouts_of(self.specs))

    def stage(self, name: StageName) -> Any:
        weights = bundles.read_weights(self._root, name, self.manifest.stages[name].fingerprint)
        return with_stored_weights(self.specs[name].shapes_only(), weights, self._root / bundles.MANIFEST)

    @functools.cached_property
    def codec(self) -> Codec:
        codec = load_codec(resolved(self._root) / bundles.CODEC)
        check_tokenizer(codec, tokenizers_of(self.specs)["acoustic"])
        return codec

    @functools.cached_property
    def semantic_tokenizer(self) -> SemanticTokenizer:
        tokenizer = load_semantic(resolved(self._root) / bundles.SEMANTIC_TOKENIZER)
        check_tokenizer(tokenizer, streams_of(self.specs)["semantic"])
        return tokenizer
