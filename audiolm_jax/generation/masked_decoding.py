"""Decodes windows of SoundStorm: one compiled loop of passes, each of which fixes its surest tokens."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jaxtyping import Int

from audiolm_jax import runtime
from audiolm_jax.generation import sampling
from audiolm_jax.generation.replicas import Replicas
from audiolm_jax.generation.windows import Decoded, Window
from audiolm_jax.layers.conformer import UnstackedConformer
from audiolm_jax.layers.linear import jit_for_decoding, round_weights
from audiolm_jax.models import masking
from audiolm_jax.models.soundstorm import MASK, Canvas, SoundStorm, SoundStormSpec
from audiolm_jax.models.spec import Batch

_SHORTEST_BUCKET = 64  # frames
_CPU_POSITIONS, _ACCELERATOR_POSITIONS = 1024, 16_384  # at most, in a batch of several windows


def hidden_in(canvas: Canvas, group: Int[Array, ""]) -> Array:
    return (canvas.ids[:, group] == MASK) & canvas.valid[:, None]


class Network(nnx.Module):
    """A model laid out for decoding."""

    def __init__(self, model: SoundStorm) -> None:
        tables = model.tables()
        self.tables = nnx.data(tables._replace(heads=tables.heads.astype(model.spec.dtype)))
        self.model = nnx.clone(model)
        self.model.conformer = UnstackedConformer(model.conformer)
        self.vectors = nnx.data(sampling.vectors_to_pull(model))
        round_weights(self)

    def refine(
        self,
        canvas: Canvas,
        group: Int[Array, ""],
        done: Int[Array, ""],
        passes: Int[Array, ""],
        count: Int[Array, "batch"],
        key_data: Int[Array, "batch 2"],
        settings: sampling.Settings,
    ) -> Canvas:
        """The next of a group's `passes`. `count` of its tokens were hidden before the first."""
        spec, hidden = self.model.spec, hidden_in(canvas, group)
        logits = self.model.logits(self.tables, canvas, group)
        batch, levels, frames, _ = logits.shape
        logits = lax.collapse(logits, 0, 3)

        def drawn() -> Array:
            # A key for each token, so that neither padding nor neighbours change its draw.
            fold_in, keys = jnp.vectorize(jax.random.fold_in), jax.random.wrap_key_data(key_data)
            places = jnp.arange(frames) * levels + jnp.arange(levels)[:, None]
            own = fold_in(fold_in(fold_in(keys, group), done)[:, None, None], places)
            return sampling.sample(logits, own.ravel(), settings)

        codes = lax.cond(done + 1 < passes, drawn, lambda: logits.argmax(-1))
        if self.vectors is not None:
            vectors = lax.dynamic_slice_in_dim(self.vectors, group * levels, levels)
            by_level = jax.vmap(sampling.pulled, (0, 0, 0, None))
            pull = jax.vmap(lambda codes, logits: by_level(codes, logits, vectors, settings))
            codes = pull(codes.reshape(hidden.shape), logits.reshape(*hidden.shape, -1)).ravel()
        chosen = logits.max(-1) if spec.flat else jnp.take_along_axis(logits, codes[:, None], -1)[:, 0]
        confidence = (chosen - jax.nn.logsumexp(logits, -1)).reshape(hidden.shape)
        ranks = jnp.where(hidden, -confidence, jnp.inf).reshape(batch, -1).argsort().argsort()
        fixing = hidden.sum((1, 2)) - masking.left_hidden(count, done + 1, passes)
        # A last pass fixes all, even where logits that are not numbers have no rank.
        fixed = hidden & ((ranks < fixing[:, None]).reshape(hidden.shape) | (done + 1 >= passes))
        target = spec.tokens.target
        first_ids = target.first_id + (group * levels + jnp.arange(levels)[:, None]) * target.size
        ids = jnp.where(fixed, first_ids + codes.reshape(hidden.shape), canvas.ids[:, group])
        return canvas._replace(ids=canvas.ids.at[:, group].set(ids))

    def loop(
        self,
        batch: Batch,
        lengths: Int[Array, "batch"],
        schedule: Int[Array, "groups"],
        key_data: Int[Array, "batch 2"],
        settings: sampling.Settings,
    ) -> Int[Array, "batch levels frames"]:
        """The ids, with none hidden."""

        def finish(group: Array, canvas: Canvas) -> Canvas:
            def refine(done: Array, canvas: Canvas) -> Canvas:
                return self.refine(canvas, group, done, schedule[group], count, key_data, settings)

            count = hidden_in(canvas, group).sum((1, 2))
            return lax.fori_loop(0, schedule[group], refine, canvas)

        finished = lax.fori_loop(0, len(schedule), finish, self.model.canvas(batch, lengths))
        return lax.collapse(finished.ids, 1, 3)


prepared = jax.jit(Network)


def bucket(frames: int, most: int) -> int:
    """There are four to each doubling, so that padding is under a fifth of the work."""
    unit = 1 << max(0, frames.bit_length() - 3)
    return min(max(_SHORTEST_BUCKET, frames + -frames % unit), most)


def batches(
    spec: SoundStormSpec, lengths: Sequence[int], devices: int = 1
) -> Iterator[tuple[int, list[int]]]:
    """The frames of each, with the windows that go into it.

    A window's own length alone decides its bucket. No batch gets empty rows, which would cost in full.
    """
    buckets = collections.defaultdict(list)
    for index, length in enumerate(lengths):
        buckets[bucket(length, spec.tokens.frames)].append(index)
    positions = _CPU_POSITIONS if runtime.on_cpu() else _ACCELERATOR_POSITIONS
    for frames, left in buckets.items():
        most = max(1, min(positions // (frames * spec.rows), -(-len(left) // devices)))
        while left:
            size = 1 << (min(len(left), most).bit_length() - 1)
            yield frames, left[:size]
            del left[:size]


class MaskedDecoder:
    """Compiles once for each bucket of lengths and each power of two of windows, whatever the schedule."""

    def __init__(self, model: SoundStorm) -> None:
        self.tokens, self._spec = model.spec.tokens, model.spec
        self._replicas = Replicas(prepared(model))

    def __call__(
        self, windows: Sequence[Window], key_data: Int[np.ndarray, "windows 2"], settings: sampling.Settings
    ) -> list[Decoded]:
        schedule = np.array(self._spec.schedule(settings.passes or self._spec.passes))
        lengths = np.array([len(window.known["conditioning"]) for window in windows], int)
        loop, settings, decoded = jit_for_decoding(Network.loop), settings._replace(passes=()), {}

        def decode(network: Network, job: tuple[int, list[int]]) -> None:
            tokens, rows = dataclasses.replace(self.tokens, frames=job[0]), job[1]
            batch = tokens.batch([windows[row].known for row in rows], len(rows))
            ids = np.asarray(loop(network, batch, lengths[rows], schedule, key_data[rows], settings))
            for row, codes in zip(rows, tokens.target.codes(ids.mT), strict=True):
                decoded[row] = Decoded(codes[lengths[row] - windows[row].frames : lengths[row]])

        self._replicas.map(decode, list(batches(self._spec, lengths.tolist(), self._replicas.count)))
        return [decoded[row] for row in range(len(windows))]
