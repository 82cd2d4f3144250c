"""The stages and tokenizers of a bundle, and the checks that they belong together."""

import functools
from collections.abc import Mapping

from audiolm_jax.errors import UserError
from audiolm_jax.models.layout import STAGES, STREAMS, StageName
from audiolm_jax.models.stage import Stage, StageSpec
from audiolm_jax.paths import Location, resolved
from audiolm_jax.storage import bundles, documents
from audiolm_jax.storage.records import Stream, StreamName
from audiolm_jax.tokenizers.interfaces import Codec, Tokenizer
from audiolm_jax.tokenizers.registry import load_codec
from audiolm_jax.tokenizers.semantic import SemanticTokenizer, load_semantic


def check_stages(specs: Mapping[StageName, StageSpec]) -> None:
    """Any of the three may be missing."""
    semantic, coarse, fine = (specs[name].tokens if name in specs else None for name in STAGES)
    fault = None
    if semantic and coarse and semantic.semantic != coarse.semantic:
        fault = "The semantic and coarse stages were trained on different semantic tokenizers"
    elif semantic and coarse and not coarse.has_end and not semantic.has_durations:
        fault = "An aligned coarse stage needs durations, which a paper-layout semantic stage does not give"
    elif coarse and fine and coarse.stream("acoustic").fingerprint != fine.stream("acoustic").fingerprint:
        fault = "The coarse and fine stages were trained on different codecs"
    elif coarse and fine and coarse.coarse_levels != fine.coarse_levels:
        fault = (
            f"The coarse stage gives {coarse.coarse_levels} levels; the fine one takes {fine.coarse_levels}"
        )
    if fault:
        raise UserError(f"{fault}. Use stages that belong together.")


def streams_of(specs: Mapping[StageName, StageSpec]) -> dict[StreamName, Stream]:
    return {name: spec.tokens.stream(name) for stage, spec in specs.items() for name in STREAMS[stage]}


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
        self.manifest = documents.read(path, bundles.BundleManifest)
        stages = self.manifest.stages
        self.specs = {
            name: documents.from_json(StageSpec, stages[name].model, path)
            for name in STAGES
            if name in stages
        }
        check_stages(self.specs)

    def stage(self, name: StageName) -> Stage:
        weights = bundles.read_weights(self._root, name, self.manifest.stages[name].fingerprint)
        return Stage.of(self.specs[name], weights)

    @functools.cached_property
    def codec(self) -> Codec:
        codec = load_codec(resolved(self._root) / bundles.CODEC)
        check_tokenizer(codec, streams_of(self.specs)["acoustic"])
        return codec

    @functools.cached_property
    def semantic_tokenizer(self) -> SemanticTokenizer:
        tokenizer = load_semantic(resolved(self._root) / bundles.SEMANTIC_TOKENIZER)
        check_tokenizer(tokenizer, streams_of(self.specs)["semantic"])
        return tokenizer
