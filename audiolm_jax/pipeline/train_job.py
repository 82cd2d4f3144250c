"""What training one stage is told."""

import dataclasses
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from audiolm_jax import runtime
from audiolm_jax.errors import UserError
from audiolm_jax.layers.transformer import TransformerConfig
from audiolm_jax.models.layout import STAGES, LayoutName, StageName
from audiolm_jax.paths import TypedLocation
from audiolm_jax.training.config import TrainerConfig


def _with_weights(typed: object) -> object:
    return {} if typed is None else typed if isinstance(typed, dict) else {typed: 1}


Weight = Annotated[float, Field(gt=0, allow_inf_nan=False)]
RecordSets = Annotated[dict[TypedLocation, Weight], BeforeValidator(_with_weights)]


@dataclasses.dataclass(frozen=True)
class StageConfig:
    """A stage as users choose it. The records decide the rest of its `StageSpec`."""

    name: StageName
    network: TransformerConfig
    layout: LayoutName = "aligned"
    coarse_levels: PositiveInt = 4
    crop_seconds: PositiveFloat | None = None  # None is the paper's: 30, 10 or 3
    code_vectors: bool = False  # make the embeddings and heads projections of the tokenizers' own vectors
    z_loss: NonNegativeFloat = 1e-4
    dtype: runtime.ComputeType | None = None  # None is the machine's fastest, chosen when a run starts


@dataclasses.dataclass(frozen=True)
class TrainJob:
    model: StageConfig
    trainer: TrainerConfig
    records_dir: RecordSets  # typed as one folder, or as several with their weights
    model_dir: TypedLocation
    task: str  # the model's own, or the name of a seqio Task or Mixture
    task_feature_lengths: dict[str, PositiveInt] | None = None  # only where no records give them
    token_rates: Literal["paper", "any"] = "any"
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
