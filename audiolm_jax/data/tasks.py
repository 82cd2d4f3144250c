"""The semantic, coarse and fine tasks: pure functions from a number to a crop of the records."""

import numpy as np

from audiolm_jax import timegrid
from audiolm_jax.errors import UserError
from audiolm_jax.models.layout import STREAMS, Example, LayoutName, StageName, TokenLayout
from audiolm_jax.storage.records import SPLITS, Records, Split

CROP_SECONDS: dict[StageName, float] = {"semantic": 30, "coarse": 10, "fine": 3}


class Task:
    def __init__(
        self,
        records: Records,
        stage: StageName,
        layout: LayoutName = "aligned",
        coarse_levels: int = 4,
        crop_seconds: float | None = None,
    ) -> None:
        self.records = records
        if not len(records.lengths("train")):
            raise UserError(f"The records in {records.root} hold no training audio.")
        grid_rate = records.manifest.grid_rate
        # A crop longer than every segment would only add padding, and positions that are never trained.
        wanted = timegrid.frames_within(crop_seconds or CROP_SECONDS[stage], grid_rate)
        self._crop = min(wanted, int(records.lengths("train").max()))
        streams = {name: records.stream(name) for name in STREAMS[stage]}
        self._frames_per_step = timegrid.convert(1, grid_rate, streams[STREAMS[stage][-1]].frame_rate)
        self.tokens = TokenLayout(
            stage,
            layout,
            semantic=streams.get("semantic"),
            acoustic=streams.get("acoustic"),
            coarse_levels=None if stage == "semantic" else coarse_levels,
            frames=self._crop * self._frames_per_step,
        )
        # A short segment is drawn whole and a long one in part, so these odds weigh all seconds alike.
        self._odds = {split: np.cumsum(records.lengths(split).clip(min=self._crop)) for split in SPLITS}
        self._tiles = {
            split: np.pad(-(-records.lengths(split) // self._crop), (1, 0)).cumsum() for split in SPLITS
        }

    def _example(self, split: Split, segment: int, start: int) -> Example:
        stop = min(start + self._crop, int(self.records.lengths(split)[segment]))
        tokens = {name: self.records.tokens(name, split, segment) for name in STREAMS[self.tokens.stage]}
        return self.tokens.example(tokens, start * self._frames_per_step, stop * self._frames_per_step)

    def draw(self, split: Split, seed: int, index: int) -> Example:
        """Example `index` of an endless random sequence."""
        rng, odds = np.random.default_rng([seed, index]), self._odds[split]
        segment = int(np.searchsorted(odds, rng.integers(odds[-1]), side="right"))
        length = int(self.records.lengths(split)[segment])
        # Centred on a random moment and then moved inside, so that a segment's edges are not neglected.
        start = min(int(rng.integers(length)) - self._crop // 2, length - self._crop)
        return self._example(split, segment, max(0, start))

    def tile_count(self, split: Split) -> int:
        return int(self._tiles[split][-1])

    def tile(self, split: Split, index: int) -> Example:
        """Example `index` of the consecutive crops that cover the split exactly once."""
        segment = int(np.searchsorted(self._tiles[split], index, side="right")) - 1
        return self._example(split, segment, int(index - self._tiles[split][segment]) * self._crop)

    def tiles(self, split: Split, most: int) -> list[Example]:
        """All of them, or `most` spread evenly."""
        count = self.tile_count(split)
        chosen = min(count, most)
        return [self.tile(split, number * count // chosen) for number in range(chosen)]
