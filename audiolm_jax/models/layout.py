"""How a stage's tokens become ids and sequences. Training and generation share it.

A stage models its *target* tokens given its *source* tokens:

    stage        source            target
    semantic     none              semantic tokens with repeats removed ("units")
    coarse       semantic tokens   the codec's first levels
                 or none           the same ("acoustic-only")
    fine         coarse codes      the codec's other levels
    soundstorm   semantic tokens   all levels
                 or coarse codes   the other levels

Ids run: padding, end, the source's levels, the target's levels. In the `paper` layout the source is a
prefix (`inputs`). In the `aligned` layout each frame is told the source around its own time (`conditioning`).
SoundStorm is always aligned, and a frame is told the source of its own time alone.
Where the semantic tokens are the codec's first level, an aligned stage's targets begin at the second.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal

import numpy as np
from jaxtyping import Int

from audiolm_jax.errors import UserError
from audiolm_jax.storage.records import Stream, StreamName
from audiolm_jax.tokenizers.interfaces import Codes, check_ids

StageName = Literal["semantic", "coarse", "fine", "soundstorm"]
LayoutName = Literal["paper", "aligned"]
Example = dict[str, np.ndarray]

AUTOREGRESSIVE: tuple[StageName, ...] = ("semantic", "coarse", "fine")
STAGES: tuple[StageName, ...] = (*AUTOREGRESSIVE, "soundstorm")
PAD, END = 0, 1
LOOK_BEHIND, LOOK_AHEAD = 1, 2
LONGEST_DURATION = 32  # frames; a longer run of one unit counts as this long


@dataclasses.dataclass(frozen=True)
class IdRange:
    """The ids of some levels of a stream: level q of them starts at first_id + q * size."""

    first_id: int
    stream: StreamName
    first_level: int
    levels: int
    size: int

    @property
    def end_id(self) -> int:
        return self.first_id + self.levels * self.size

    @property
    def columns(self) -> slice:
        return slice(self.first_level, self.first_level + self.levels)

    def ids(self, codes: Codes) -> Int[np.ndarray, "frames levels"]:
        check_ids(codes, self.size, f"The {self.stream} tokens")
        return codes.astype(np.int32) + np.arange(self.first_id, self.end_id, self.size, dtype=np.int32)

    def codes(self, ids: Any) -> Any:
        return (ids - self.first_id) % self.size


def runs(tokens: Codes) -> tuple[Codes, Int[np.ndarray, "units"]]:
    """One-level tokens with repeats removed, and how many frames each lasted."""
    starts = np.flatnonzero(np.diff(tokens[:, 0].astype(int), prepend=-1))
    return tokens[starts], np.diff(starts, append=len(tokens))


@dataclasses.dataclass(frozen=True)
class TokenLayout:
    stage: StageName
    layout: LayoutName
    semantic: Stream | None  # None where the stage does not use the stream
    acoustic: Stream | None
    coarse_levels: int | None  # None where the stage does not divide the levels
    frames: int  # of the target's stream in one crop, and so in one window of generation

    def __post_init__(self) -> None:
        needs_coarse = self.stage in ("coarse", "fine") or (self.stage == "soundstorm" and not self.semantic)
        if (
            not (self.semantic if self.stage == "semantic" else self.acoustic)
            or (self.coarse_levels or 0) < needs_coarse
        ):
            raise UserError(f"The {self.stage} stage lacks its tokens.")
        if self.frames < 2:
            raise UserError(
                f"The {self.stage} stage's crops would hold fewer than two frames. Use longer ones."
            )
        if self.acoustic and self.acoustic.levels < (self.coarse_levels or 0) + (self.stage != "coarse"):
            setting = "given_levels" if self.stage == "soundstorm" else "COARSE_LEVELS"
            raise UserError(
                f"{self.acoustic.levels} levels are too few for a {self.stage} stage whose {setting} is "
                f"{self.coarse_levels}. Tokenize more levels, or lower that."
            )
        if not self.target.levels:
            raise UserError(
                f"The semantic tokens are the codec's first level, which leaves the {self.stage} stage none. "
                "Give it two levels or more."
            )

    @property
    def streams(self) -> dict[StreamName, Stream]:
        """Those in use: the source's first, the target's last."""
        both: dict[StreamName, Stream | None] = {"semantic": self.semantic, "acoustic": self.acoustic}
        return {name: stream for name, stream in both.items() if stream}

    def _range(self, part: StageName, first_id: int) -> IdRange:
        """The ids of what that stage generates."""
        name: StreamName = "semantic" if part == "semantic" else "acoustic"
        stream, coarse = self.streams[name], self.coarse_levels or 0
        first, last = {"semantic": (0, 1), "coarse": (0, coarse)}.get(part, (coarse, stream.levels))
        if name == "acoustic" and self.layout == "aligned" and self.semantic and self.semantic.of_codec:
            first = 1
        return IdRange(first_id, name, first, last - first, stream.size)

    @functools.cached_property
    def source(self) -> IdRange | None:
        if self.stage == "semantic" or (self.stage == "coarse" and not self.semantic):
            return None
        return self._range("semantic" if self.semantic else "coarse", END + 1)

    @functools.cached_property
    def target(self) -> IdRange:
        return self._range(self.stage, self.source.end_id if self.source else END + 1)

    @property
    def frame_rate(self) -> Fraction:
        return self.streams[self.target.stream].frame_rate

    @functools.cached_property
    def source_per_frame(self) -> Fraction:
        return self.streams[(self.source or self.target).stream].frame_rate / self.frame_rate

    @property
    def has_end(self) -> bool:
        """Only a stage that is given units without their durations has to say when it is done."""
        return (self.stage, self.layout) == ("coarse", "paper") and self.source is not None

    @property
    def has_durations(self) -> bool:
        return (self.stage, self.layout) == ("semantic", "aligned")

    @property
    def is_packed(self) -> bool:
        """With repeats removed, a crop would fill only part of a row."""
        return self.stage == "semantic"

    @property
    def margins(self) -> tuple[int, int]:
        """Frames of aligned conditioning before and after a frame's own."""
        return (0, 0) if self.stage == "soundstorm" else (LOOK_BEHIND, LOOK_AHEAD)

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The features of an example, at their largest."""
        shapes: dict[str, tuple[int, ...]] = {"targets": (self.frames * self.target.levels + self.has_end,)}
        source_levels = self.source.levels if self.source else 0
        if self.layout == "paper":
            shapes["inputs"] = (math.ceil(self.frames * self.source_per_frame) * source_levels,)
        elif self.source:
            slots = math.ceil(self.source_per_frame) * source_levels
            shapes["conditioning"] = (self.frames + sum(self.margins), slots)
        elif self.has_durations:
            shapes["durations"] = shapes["targets"]
        return shapes

    def context(self, source: Codes, start: int, stop: int) -> Example:
        """What target frames start to stop are told of `source`, which begins at the same time as frame 0."""
        if self.source is None:
            return {"inputs": np.zeros(0, np.int32)} if self.layout == "paper" else {}
        ratio = self.source_per_frame
        if self.layout == "paper":
            first = start * ratio.numerator // ratio.denominator
            prefix = source[first : first - (start - stop) * ratio.numerator // ratio.denominator]
            return {"inputs": self.source.ids(runs(prefix)[0] if self.has_end else prefix).ravel()}
        frames = np.arange(start - self.margins[0], stop + self.margins[1])[:, None]
        at = frames * ratio.numerator // ratio.denominator + np.arange(math.ceil(ratio))
        ids = self.source.ids(source[at.clip(0, len(source) - 1)])
        inside = (at >= 0) & (at < len(source))
        return {"conditioning": np.where(inside[..., None], ids, PAD).reshape(len(frames), -1)}

    def example(self, tokens: Mapping[StreamName, Codes], start: int, stop: int) -> Example:
        """A crop of one segment, not yet padded."""
        target = tokens[self.target.stream][start:stop, self.target.columns]
        target, durations = runs(target) if self.stage == "semantic" else (target, np.zeros(0))
        ids = self.target.ids(target).ravel()
        example = {"targets": np.append(ids, np.int32(END)) if self.has_end else ids}
        if self.has_durations:
            example["durations"] = durations.clip(max=LONGEST_DURATION).astype(np.int32)
        source = tokens[self.source.stream][:, self.source.columns] if self.source else target[:0]
        return example | self.context(source, start, stop)

    def batch(self, examples: list[Example], size: int) -> Example:
        """Examples padded to one shape, and with empty examples to `size` rows."""
        batch = {name: np.full((size, *shape), PAD, np.int32) for name, shape in self.shapes.items()}
        for row, example in enumerate(examples):
            for name, values in example.items():
                batch[name][row, : len(values)] = values
        return batch

    def packed_batch(self, rows: list[list[Example]]) -> Example:
        """Each row's examples end to end, cut off where it is full. `starts` has where each one begins."""

        def joined(examples: list[Example]) -> Example:
            lengths = [len(example["targets"]) for example in examples]
            starts = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)
            return {name: np.concatenate([x[name] for x in examples]) for name in examples[0]} | {
                "starts": starts
            }

        whole, (time,) = list(map(joined, rows)), self.shapes["targets"]
        return {name: np.array([row[name][:time] for row in whole], np.int32) for name in whole[0]}
