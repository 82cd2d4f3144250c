"""What a run is told beside its stages. It lies apart so that reading gin files imports no TFDS."""

import dataclasses
from fractions import Fraction
from typing import Annotated, Literal, get_args

from pydantic import Field, PositiveFloat, PositiveInt

from audiolm_jax.data import fidelity, spoken_grammar
from audiolm_jax.errors import UserError
from audiolm_jax.models.layout import AUTOREGRESSIVE, StageName
from audiolm_jax.pipeline.fit_semantic import SemanticConfig
from audiolm_jax.storage.records import Stream, StreamName
from audiolm_jax.tokenizers.registry import DEFAULT_CODEC, DEFAULT_LEVELS

USUAL_ENCODER_RATE = Fraction(50)
TokenizerName = Literal["codec", "encoder"]
TOKENIZERS: tuple[TokenizerName, ...] = get_args(TokenizerName)


@dataclasses.dataclass(frozen=True)
class RunConfig:
    semantic: SemanticConfig | None = None  # None takes the codec's first level
    stages: tuple[StageName, ...] = AUTOREGRESSIVE
    codec: str = DEFAULT_CODEC
    codec_recipe: str | None = None  # a gin file. The run then trains its own, under the scope codec/
    encoder_recipe: str | None = None  # likewise
    levels: PositiveInt = DEFAULT_LEVELS
    least_fidelity: fidelity.Least = fidelity.LEAST
    corpus_clips: Annotated[int, Field(ge=3, le=spoken_grammar.MOST_CLIPS)] = 182  # of the built-in corpus
    # Minutes of audio, each with what the recipe gives for fewer.
    too_little: dict[PositiveFloat, str] = dataclasses.field(default_factory=dict)
    sample_seconds: Annotated[float, Field(ge=1, le=600)] = 10
    prompt_seconds: PositiveFloat | None = None  # of the sample that continues; None is 30% of it

    def __post_init__(self) -> None:
        if not {"coarse", "soundstorm"} & set(self.stages):
            raise UserError("A run's stages must hold coarse or soundstorm.")
        if self.codec_recipe and self.codec != DEFAULT_CODEC:
            raise UserError("Set RunConfig.codec or RunConfig.codec_recipe, not both.")
        if (self.codec_recipe or self.encoder_recipe) and not self.semantic:
            raise UserError("A run that trains a tokenizer needs RunConfig.semantic = @SemanticConfig().")
        if self.encoder_recipe and self.semantic and self.semantic.encoder != SemanticConfig.encoder:
            raise UserError("Set SemanticConfig.encoder or RunConfig.encoder_recipe, not both.")
        if self.prompt >= self.sample_seconds:
            raise UserError("RunConfig.prompt_seconds must be less than its sample_seconds.")

    @property
    def prompt(self) -> float:
        return self.prompt_seconds or 0.3 * self.sample_seconds

    def streams(
        self, codec_rate: Fraction, codes: int, encoder_rate: Fraction | None = None
    ) -> dict[StreamName, Stream]:
        """What its records will hold. A pretrained encoder is taken to have the default one's rate."""
        semantic = Stream(codec_rate, 1, codes, "", of_codec=True)
        if self.semantic:
            rate = encoder_rate or USUAL_ENCODER_RATE
            semantic = Stream(rate / self.semantic.pool_at(rate), 1, self.semantic.clusters, "")
        return {"semantic": semantic, "acoustic": Stream(codec_rate, self.levels, codes, "")}

    @property
    def recipes(self) -> dict[TokenizerName, str]:
        """Of the tokenizers that the run trains."""
        given = zip(TOKENIZERS, (self.codec_recipe, self.encoder_recipe), strict=True)
        return {name: recipe for name, recipe in given if recipe}
