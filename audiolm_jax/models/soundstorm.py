"""SoundStorm, in the paper's form and flat: from a batch to a loss."""

import dataclasses
import math
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool, Float, Int
from pydantic import Field, PositiveInt

from audiolm_jax import limits, sharding
from audiolm_jax.errors import UserError
from audiolm_jax.layers.conformer import Conformer, conformer_flops
from audiolm_jax.layers.dropout import RowKeys, split_keys
from audiolm_jax.layers.linear import project
from audiolm_jax.models import code_table, losses, masking
from audiolm_jax.models.code_table import CodeTable
from audiolm_jax.models.layout import PAD, IdRange
from audiolm_jax.models.spec import Batch, Spec

MASK = PAD  # the id of a hidden token, which is no code's
Passes = Annotated[tuple[Annotated[int, Field(gt=0, le=1024)], ...], Field(min_length=1)]
Logits = Float[Array, "batch levels frames codes"]  # of one group


@dataclasses.dataclass(frozen=True)
class SoundStormSpec(Spec):
    FORMAT: ClassVar[str] = "soundstorm"
    VERSION: ClassVar[int] = 1

    flat: bool = False
    kernel: Annotated[PositiveInt, Field(le=limits.KERNEL)] = 5
    passes: Passes = (16,)

    def __post_init__(self) -> None:
        if self.tokens.stage != "soundstorm" or self.tokens.layout != "aligned":
            raise UserError("SoundStorm takes only its own stage's tokens.")
        super().__post_init__()
        self.schedule(self.passes)
        if self.network.width // self.network.heads % 2:
            raise UserError(
                f"Rotary positions need an even depth, and {self.network.heads} heads split a width of "
                f"{self.network.width} into odd ones."
            )

    @property
    def groups(self) -> tuple[int, int]:
        """How many there are, and the levels in each."""
        levels = self.tokens.target.levels
        return (1, levels) if self.flat else (levels, 1)

    @property
    def slots(self) -> int:
        """Conditioning tokens a frame."""
        return self.tokens.shapes["conditioning"][1]

    @property
    def rows(self) -> int:
        """Positions a frame."""
        return self.slots + self.tokens.target.levels if self.flat else 1

    @property
    def positions(self) -> int:
        return self.rows * self.tokens.frames

    def schedule(self, passes: tuple[int, ...]) -> tuple[int, ...]:
        """Those of every group: one each, after the given ones."""
        count, _ = self.groups
        if len(passes) > count:
            takes = "is flat, and takes one" if self.flat else f"generates {count} levels"
            raise UserError(f"passes has {len(passes)} numbers, but this SoundStorm {takes}.")
        return passes + (1,) * (count - len(passes))

    def build(self, rngs: nnx.Rngs) -> SoundStorm:
        return SoundStorm(self, rngs)

    def pass_flops(self, frames: int) -> int:
        heads = 2 * frames * self.groups[1] * self.network.width * self.tokens.target.size
        return conformer_flops(self.network, self.rows * frames) + heads

    def training_flops(self) -> int:
        return 3 * self.pass_flops(self.tokens.frames)


class Canvas(NamedTuple):
    """What the model sees."""

    source: Int[Array, "batch slots frames"]
    ids: Int[Array, "batch groups levels frames"]
    valid: Bool[Array, "batch frames"]

    def hiding(self, hidden: Bool[Array, "..."]) -> Canvas:
        return self._replace(ids=jnp.where(hidden, MASK, self.ids))


class Tables(NamedTuple):
    """Computed once for a whole batch, or for all of decoding."""

    source: Float[Array, "slots codes width"]
    target: Float[Array, "levels codes width"]
    heads: Float[Array, "groups levels codes width"]


class SoundStorm(nnx.Module):
    def __init__(self, spec: SoundStormSpec, rngs: nnx.Rngs) -> None:
        source, target, width = spec.tokens.source, spec.tokens.target, spec.network.width
        assert source is not None
        rows = spec.slots + target.levels
        scale = 1 if spec.flat else 1 / math.sqrt(rows)
        self.spec = spec
        self.conformer: Any = Conformer(spec.network, spec.kernel, spec.dtype, rngs)
        self.source_vectors = nnx.data(code_table.placeholder(source, spec.source_depth))
        self.target_vectors = nnx.data(code_table.placeholder(target, spec.target_depth))
        # Each slot has a table of its own, or a sum would lose the order of a frame's semantic tokens.
        slots = dataclasses.replace(source, levels=spec.slots)
        self.source_embedding = CodeTable(slots, width, spec.source_depth, rngs, scale)
        self.target_embedding = CodeTable(target, width, spec.target_depth, rngs, scale)
        self.mask_embedding = sharding.parameter(rngs.normal((rows, width)) * scale, "embed")
        if spec.flat:
            self.row_embedding = sharding.parameter(rngs.normal((rows, width)), "embed")
        self.heads = CodeTable.for_heads(target, width, spec.target_depth, rngs)
        self.head_bias = sharding.parameter(jnp.zeros((target.levels, target.size)), "vocab")
        self.unigram = code_table.uniform(target)

    def tables(self) -> Tables:
        dtype = self.spec.dtype
        heads = self.heads(self.target_vectors, dtype)
        # Gathering the tables costs less than moving what is looked up in them.
        return Tables(
            sharding.constrained(self.source_embedding(self.source_vectors, dtype)),
            sharding.constrained(self.target_embedding(self.target_vectors, dtype)),
            heads.reshape(*self.spec.groups, *heads.shape[1:]),
        )

    def canvas(self, batch: Batch, lengths: Int[Array, "batch"] | None = None) -> Canvas:
        """With `lengths`, the frames from the end of the targets up to them are hidden."""
        rows, frames, _ = batch["conditioning"].shape
        ids = jnp.moveaxis(batch["targets"].reshape(rows, frames, *self.spec.groups), 1, -1)
        valid = ids[:, 0, 0] != PAD if lengths is None else jnp.arange(frames) < lengths[:, None]
        return Canvas(batch["conditioning"].mT, ids, valid)

    def _embedded(self, tables: Tables, canvas: Canvas) -> Float[Array, "batch rows frames width"]:
        def look_up(table: Array, ids: Array, id_range: IdRange | None, masks: Array) -> Array:
            assert id_range is not None
            found = table[jnp.arange(len(table))[:, None], id_range.codes(ids)]
            found = sharding.constrained(found, "batch", None, None, None)
            return jnp.where(ids[..., None] == MASK, masks[:, None], found)

        tokens, masks, slots = self.spec.tokens, self.mask_embedding[...], self.spec.slots
        parts = (
            look_up(tables.source, canvas.source, tokens.source, masks[:slots]),
            look_up(tables.target, lax.collapse(canvas.ids, 1, 3), tokens.target, masks[slots:]),
        )
        if self.spec.flat:
            return jnp.concatenate(parts, axis=1) + self.row_embedding[...][:, None]
        return parts[0].sum(1, keepdims=True) + parts[1].sum(1, keepdims=True)

    def logits(
        self, tables: Tables, canvas: Canvas, group: Int[Array, "..."], dropout_keys: RowKeys | None = None
    ) -> Logits:
        """Only the heads of the group in hand are computed. It is one for all examples, or one each."""
        x, dtype = self._embedded(tables, canvas), self.spec.dtype
        x = self.conformer(lax.collapse(x, 1, 3), canvas.valid, dropout_keys).reshape(x.shape)
        x = x[:, -self.spec.groups[1] :]
        if group.ndim:
            heads = sharding.constrained(tables.heads[group], "batch", None, "vocab", None)
            logits = project(x, heads, dtype)
        else:
            logits = project(lax.collapse(x.swapaxes(0, 1), 1, 3), tables.heads[group], dtype)
            logits = logits.reshape(x.shape[1], len(x), x.shape[2], -1).swapaxes(0, 1)
        bias = self.head_bias[...].reshape(*self.spec.groups, 1, -1)[group]
        return sharding.constrained(logits + bias, "batch", None, None, "vocab")

    def _first_pass(self, canvas: Canvas, group: Int[Array, ""]) -> Canvas:
        return canvas.hiding(jnp.arange(self.spec.groups[0])[:, None, None] >= group)

    def target_logits(self, batch: Batch) -> Float[Array, "groups batch levels frames codes"]:
        """Each group's first pass, given the true earlier groups and no prompt."""
        tables, canvas = self.tables(), self.canvas(batch)
        return lax.map(
            lambda group: self.logits(tables, self._first_pass(canvas, group), group),
            jnp.arange(self.spec.groups[0]),
        )

    def _scored(
        self, tables: Tables, true: Canvas, shown: Canvas, group: Int[Array, "..."], keys: RowKeys | None
    ) -> tuple[Array, losses.Metrics]:
        """Over the hidden tokens of the group in hand."""
        target = self.spec.tokens.target
        in_hand = jnp.arange(self.spec.groups[0])[:, None, None] == group[..., None, None, None]
        labels = target.codes(jnp.where(in_hand, true.ids, 0).sum(1))
        nats, log_norm = losses.cross_entropy(self.logits(tables, shown, group, keys), labels)
        counted = (shown.ids != true.ids) & in_hand
        metrics = {"loss": losses.total(nats[:, None], counted)}
        z_loss = self.spec.z_loss * losses.total(jnp.square(log_norm)[:, None], counted).sum
        nats, counted = (
            lax.collapse(x, 1, 3).swapaxes(0, 1) for x in jnp.broadcast_arrays(nats[:, None], counted)
        )
        return metrics["loss"].sum + z_loss, metrics | losses.by_level(nats, counted, target.first_level)

    def loss(self, batch: Batch, keys: RowKeys | None) -> tuple[Array, losses.Metrics]:
        """With keys, under a random mask. With none, every token counts once, in its group's first pass."""
        tables, true, groups = self.tables(), self.canvas(batch), self.spec.groups[0]
        if keys is None:
            each = lax.map(
                lambda group: self._scored(tables, true, self._first_pass(true, group), group, None),
                jnp.arange(groups),
            )
            return jax.tree.map(jnp.sum, each)
        mask_keys, dropout_keys = split_keys(keys, 2)
        group, hidden = jax.vmap(masking.training_mask, (0, 0, None))(
            mask_keys, true.valid.sum(-1), true.ids.shape[1:]
        )
        group = group if groups > 1 else jnp.array(0)  # then all examples share one copy of the heads
        return self._scored(tables, true, true.hiding(hidden), group, dropout_keys)
