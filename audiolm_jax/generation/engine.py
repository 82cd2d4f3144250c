"""A bundle at the level of tokens: from audio to its tokens, and from those through any of its stages."""

import functools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from audiolm_jax import timegrid
from audiolm_jax.audio import Clip
from audiolm_jax.errors import UserError, validated
from audiolm_jax.generation import sampling
from audiolm_jax.generation.cascade import Request, cascade, decoder_of
from audiolm_jax.generation.inputs import is_batch, one_each
from audiolm_jax.generation.parts import Parts, layouts_of, streams_of
from audiolm_jax.models.layout import StageName
from audiolm_jax.models.soundstorm import Passes, SoundStormSpec
from audiolm_jax.storage.bundles import Sampling
from audiolm_jax.storage.records import StreamName
from audiolm_jax.tokenizers.interfaces import Codes

Settings = dict[StageName, sampling.Settings]
NOTHING = np.zeros((0, 1), np.int32)  # as a source


class Engine:
    def __init__(self, parts: Parts) -> None:
        self.parts, self.layouts, self.streams = parts, layouts_of(parts.specs), streams_of(parts.specs)
        self.grid_rate = timegrid.shared_rate(*(stream.frame_rate for stream in self.streams.values()))
        self._decoder = functools.cache(lambda name: decoder_of(parts.stage(name)))

    def levels(self, stages: Sequence[StageName]) -> int:
        """Of the codec, in what those stages give."""
        return max(self.layouts[name].target.columns.stop for name in stages)

    @property
    def most_levels(self) -> int:
        return self.levels(list(self.layouts))

    def settings(
        self, stages: Sequence[StageName], passes: Any = None, spread: Any = None, **given: Any
    ) -> Settings:
        """The bundle's, but for those `given`: each is one value, or one for each stage."""
        of = f"stages ({', '.join(stages)})"
        changes = {key: one_each(key, x, len(stages), of) for key, x in given.items() if x is not None}
        pulling = [name for name in stages if sampling.can_pull(self.parts.specs[name])]
        if spread not in (None, 1) and not pulling:
            raise UserError("spread takes an aligned acoustic stage that was trained with code_vectors.")
        settings = {}
        for at, name in enumerate(stages):
            values = vars(self.parts.manifest.stages[name].sampling) | {k: x[at] for k, x in changes.items()}
            values |= {"spread": spread} if spread is not None and name in pulling else {}
            settings[name] = sampling.Settings(**vars(validated("sampling", Sampling, values)))
        if passes is not None:
            spec = self.parts.specs[stages[-1]]
            if not isinstance(spec, SoundStormSpec):
                raise UserError("passes are SoundStorm's, and the autoregressive stages would run.")
            passes = spec.schedule(validated("passes", Passes, passes if is_batch(passes) else [passes]))
            settings["soundstorm"] = settings["soundstorm"]._replace(passes=passes)
        return settings

    def tokens(self, stream: StreamName, clips: Sequence[Clip], grid: Fraction | None = None) -> list[Codes]:
        """All levels that any stage uses. Clips are cut down to the grid: padding would put in silence."""
        grid, clustered = grid or self.grid_rate, stream == "semantic" and not self.streams[stream].of_codec
        tokenizer: Any = self.parts.semantic_tokenizer if clustered else self.parts.codec
        waves = [
            clip.on_grid(timegrid.frames_within(clip.seconds, grid), grid, tokenizer.sample_rate)
            for clip in clips
        ]
        if clustered:
            return [tokens[:, None] for tokens in tokenizer.encode_batch(waves)]
        encoded = tokenizer.encode_batch(waves, self.most_levels)  # one compilation for both streams
        return [codes[:, :1] for codes in encoded] if stream == "semantic" else encoded

    def run(
        self, stages: Sequence[StageName], requests: Sequence[Request], settings: Settings
    ) -> list[tuple[Codes, Codes]]:
        return cascade(list(map(self._decoder, stages)), requests, settings)

    def source_stream(self, stage: StageName) -> StreamName:
        return "semantic" if self.layouts[stage].semantic else "acoustic"

    def source(self, stage: StageName, tokens: Mapping[StreamName, Codes]) -> Codes:
        """Of a clip's tokens, those that `stage` goes on from."""
        layout = self.layouts[stage]
        if layout.semantic:
            return tokens["semantic"]
        return tokens["acoustic"][:, layout.source.columns] if layout.source else NOTHING
