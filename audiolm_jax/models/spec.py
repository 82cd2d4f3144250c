"""What the descriptions of all models have in common."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from flax import nnx
from pydantic import Field

from audiolm_jax import limits
from audiolm_jax.layers.stack import TransformerConfig
from audiolm_jax.layers.weights import template_of, with_weights
from audiolm_jax.models.layout import TokenLayout
from audiolm_jax.runtime import ComputeType

Batch = Mapping[str, Any]
Depth = Annotated[int, Field(ge=3, le=limits.WIDTH)]


@dataclasses.dataclass(frozen=True)
class Spec(abc.ABC):
    """All that it takes to build a model again.

    The model has `spec`, `loss` for the trainer, and `target_logits(batch)` for comparing copies of it.
    """

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    tokens: TokenLayout
    network: TransformerConfig
    dtype: ComputeType
    z_loss: float = 0.0
    source_depth: Depth | None = None  # of the tokenizers' vectors, where the tables are functions of them
    target_depth: Depth | None = None

    def __post_init__(self) -> None:
        limits.require_within(
            "An example's count of positions", self.positions, (1, limits.POSITIONS), "Use shorter crops."
        )

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs) -> Any:
        """With random weights."""

    @property
    @abc.abstractmethod
    def positions(self) -> int:
        """Of the network's sequence, in one padded example."""

    @abc.abstractmethod
    def training_flops(self) -> int:
        """For one padded example, as MFU counts them: the products, three times over, and none recomputed."""

    def shapes_only(self) -> Any:
        return template_of(self.build)

    def with_weights(self, weights: Mapping[str, Any]) -> Any:
        return with_weights(self.shapes_only(), weights)
