"""The stages and tokenizers of a bundle, and the checks that they belong together."""

import functools
from collections.abc import Mapping
from pathlib import Path

from audiolm_jax.errors import UserError
from audiolm_jax.layers.weights import with_weights
from audiolm_jax.models.layout import STAGES, StageName
from audiolm_jax.models.stage import Stage, StageSpec
from audiolm_jax.storage import bundles, documents
from audiolm_jax.storage.records import Stream
from audiolm_jax.tokenizers.interfaces import Codec, Tokenizer
from audiolm_jax.tokenizers.registry import load_codec
from audiolm_jax.tokenizers.semantic import SemanticTokenizer, load_semantic


def check_stages(specs: Mapping[StageName, StageSpec]) -> None:
    if missing := [name for name in STAGES if name not in specs]:
        raise UserError(
            f"A bundle takes a semantic, a coarse and a fine stage. Missing: {', '.join(missing)}."
        )
    semantic, coarse, fine = (specs[name].tokens for name in STAGES)
    faults = {
        "The semantic and coarse stages were trained on different semantic tokenizers": (
            semantic.semantic != coarse.semantic
        ),
        "The coarse and fine stages were trained on different codecs": (
            coarse.stream("acoustic").fingerprint != fine.stream("acoustic").fingerprint
        ),
        f"The coarse stage gives {coarse.coarse_levels} levels; the fine one takes {fine.coarse_levels}": (
            coarse.coarse_levels != fine.coarse_levels
        ),
        "An aligned coarse stage needs durations, which a semantic stage in the paper layout does not give": (
            not coarse.has_end and not semantic.has_durations
        ),
    }
    for fault, found in faults.items():
        if found:
            raise UserError(f"{fault}. Use stages that belong together.")


def check_tokenizer(tokenizer: Tokenizer, stream: Stream) -> None:
    if tokenizer.fingerprint != stream.fingerprint:
        raise UserError(
            f"{tokenizer.name} is not the tokenizer that the stages were trained on: its fingerprint is "
            f"{tokenizer.fingerprint}, not {stream.fingerprint}."
        )


class Parts:
    """Each is read when it is first needed: unconditional generation never reads the encoder."""

    def __init__(self, root: Path) -> None:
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
        return with_weights(Stage.shapes_only(self.specs[name]), weights)

    @functools.cached_property
    def codec(self) -> Codec:
        codec = load_codec(self._root.absolute() / bundles.CODEC)
        check_tokenizer(codec, self.specs["fine"].tokens.stream("acoustic"))
        return codec

    @functools.cached_property
    def semantic_tokenizer(self) -> SemanticTokenizer:
        tokenizer = load_semantic(self._root.absolute() / bundles.SEMANTIC_TOKENIZER)
        check_tokenizer(tokenizer, self.specs["semantic"].tokens.stream("semantic"))
        return tokenizer
