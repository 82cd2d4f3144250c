"""What training one stage is told."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Literal, cast

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from audiolm_jax import runtime
from audiolm_jax.data.tasks import TaskConfig
from audiolm_jax.errors import UserError
from audiolm_jax.layers.stack import TransformerConfig
from audiolm_jax.models.layout import STAGES, LayoutName, StageName, TokenLayout
from audiolm_jax.models.soundstorm import Passes, SoundStormSpec
from audiolm_jax.models.spec import Spec
from audiolm_jax.models.stage import StageSpec
from audiolm_jax.models.stored import SPECS
from audiolm_jax.storage.documents import TypedLocation
from audiolm_jax.storage.records import Stream, StreamName
from audiolm_jax.training.config import TrainerConfig


def _with_weights(typed: object) -> object:
    return {} if typed is None else typed if isinstance(typed, dict) else {typed: 1}


Weight = Annotated[float, Field(gt=0, allow_inf_nan=False)]
RecordSets = Annotated[dict[TypedLocation, Weight], BeforeValidator(_with_weights)]


@dataclasses.dataclass(frozen=True)
class SoundStormConfig:
    flat: bool = False
    kernel: PositiveInt = 5
    passes: Passes = (16,)  # for the first level or levels; the others get one each
    given_levels: NonNegativeInt = 0  # of the codec, as the conditioning. With 0 that is semantic tokens
    levels: PositiveInt | None = None  # the given ones included. None is all that the records have


@dataclasses.dataclass(frozen=True)
class StageConfig:
    """A stage as users choose it. The records decide the rest of its `Spec`."""

    name: StageName
    network: TransformerConfig
    soundstorm: SoundStormConfig | None = None
    layout: LayoutName = "aligned"
    coarse_levels: PositiveInt = 4
    acoustic_only: bool = False  # a coarse stage that is given no semantic tokens
    crop_seconds: PositiveFloat | None = None  # None is the papers': 30, 10, 3 or 30
    code_vectors: bool = False  # make the embeddings and heads functions of the tokenizers' own vectors
    token_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0  # of the earlier targets
    z_loss: NonNegativeFloat = 1e-4
    dtype: runtime.ComputeType | None = None  # None is the machine's fastest, chosen when a run starts
    kind: str = StageSpec.FORMAT  # of an autoregressive stage: that, or one that users added to `SPECS`

    def __post_init__(self) -> None:
        if (self.name == "soundstorm") != (self.soundstorm is not None):
            raise UserError("The settings mix SoundStorm with another stage. Give one model file.")
        if not issubclass(SPECS.get(self.kind, Spec), StageSpec) or (
            self.soundstorm and self.kind != StageSpec.FORMAT
        ):
            raise UserError(f"The {self.name} stage has no kind {self.kind!r}. Give its --import_module.")
        if self.acoustic_only and self.name != "coarse":
            raise UserError(f"Only a coarse stage can be acoustic_only, and this is the {self.name} one.")
        if self.soundstorm and self.token_dropout:
            raise UserError("SoundStorm hides tokens by itself, so it takes no token_dropout.")
        if self.soundstorm and (self.layout, self.coarse_levels) != (
            StageConfig.layout,
            StageConfig.coarse_levels,
        ):
            raise UserError("SoundStorm takes no layout or coarse_levels. Set SoundStormConfig.given_levels.")

    @property
    def task(self) -> TaskConfig:
        storm = self.soundstorm or SoundStormConfig()
        return TaskConfig(
            self.name,
            self.layout,
            self.coarse_levels,
            self.crop_seconds,
            storm.given_levels,
            storm.levels,
            self.acoustic_only,
        )

    def spec(self, tokens: TokenLayout, dtype: runtime.ComputeType) -> Spec:
        """`dtype` is for a stage that names none."""
        shared = tokens, self.network, self.dtype or dtype, self.z_loss
        if storm := self.soundstorm:
            return SoundStormSpec(*shared, flat=storm.flat, kernel=storm.kernel, passes=storm.passes)
        return cast(type[StageSpec], SPECS[self.kind])(*shared, token_dropout=self.token_dropout)

    def spec_without_records(self, streams: Mapping[StreamName, Stream], dtype: runtime.ComputeType) -> Spec:
        grid_rate = min(stream.frame_rate for stream in streams.values())
        return self.spec(self.task.tokens(streams, self.task.crop(grid_rate) / grid_rate), dtype)


@dataclasses.dataclass(frozen=True)
class TrainJob:
    model: StageConfig
    trainer: TrainerConfig
    records_dir: RecordSets  # typed as one folder, or as several with their weights
    model_dir: TypedLocation
    task: str  # the model's own, or the name of a seqio Task or Mixture
    task_feature_lengths: dict[str, PositiveInt] | None = None  # only where no records give them
    token_rates: Literal["paper", "paper_piano", "any"] = "any"
    initial_checkpoint_path: TypedLocation | None = None

    def __post_init__(self) -> None:
        if self.task in STAGES and self.task != self.model.name:
            raise UserError(f"The {self.model.name} model cannot train on the {self.task} task.")
        if self.task_feature_lengths and (self.records_dir or self.task in STAGES):
            raise UserError(
                "With records, the lengths follow from crop_seconds. Remove TASK_FEATURE_LENGTHS."
            )
        if self.model.network.heads % self.trainer.num_partitions:
            raise UserError(
                f"num_partitions is {self.trainer.num_partitions}, which does not divide the "
                f"{self.model.network.heads} heads."
            )
