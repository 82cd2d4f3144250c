"""The ABX test of an item file and its audio, for any kind of token."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from audiolm_jax.data.abx_items import Item
from audiolm_jax.data.recordings import Recording, require_distinct_stems
from audiolm_jax.errors import Unsupported, UserError
from audiolm_jax.evaluation import abx, intervals
from audiolm_jax.evaluation.sheet import Sheet
from audiolm_jax.evaluation.subject import Tokens
from audiolm_jax.evaluation.utterances import Rule, choose
from audiolm_jax.evaluation.work import Work
from audiolm_jax.storage import tensors
from audiolm_jax.storage.results import Cell

_RULE = Rule(0.2, 3600)


class Representation(NamedTuple):
    key: str
    rate: Fraction
    tokens: Tokens
    vectors: Float[np.ndarray, "levels codes width"] | None  # a frame is the sum of its codes' vectors


class PhoneTest:
    def __init__(self, items: Sequence[Item], recordings: Sequence[Recording], work: Work) -> None:
        wanted = dict.fromkeys(item.file for item in items)
        named = [recording for recording in recordings if PurePosixPath(recording.source).stem in wanted]
        if not named:
            raise UserError(f"The audio has none of the files that the items name, such as {items[0].file}.")
        require_distinct_stems(named, "The items name")
        chosen = choose(named, _RULE)
        self.files, self._work = chosen.utterances, work
        self._files = {PurePosixPath(file.name).stem: file for file in self.files}
        self._items = [item for item in items if item.file in self._files]
        self._key = tensors.fingerprint(self._items, {stem: x.key for stem, x in self._files.items()})
        missing = wanted.keys() - {PurePosixPath(x.source).stem for x in named}
        self._unscored = chosen.unscored | dict.fromkeys(sorted(missing), "ABX: there is no such file")

    def scores(self, tokens: Representation, sheet: Sheet) -> dict[str, Cell]:
        if (vectors := tokens.vectors) is None:
            raise Unsupported("The codec gives no output_vectors")
        rate, levels = float(tokens.rate), np.arange(len(vectors))
        whole = {stem: tokens.tokens(file)[:, : len(vectors)] for stem, file in self._files.items()}
        codes = {item: whole[item.file][item.frames(rate)] for item in self._items}
        empty = (item for item in self._items if not len(codes[item]))
        sheet.unscored |= self._unscored
        sheet.unscored |= {
            f"{x.file} at {x.onset:g} s, at {rate:g} Hz": "ABX: it covers no frame" for x in empty
        }
        contexts = abx.by_context(item for item in self._items if len(codes[item]))
        tally = functools.partial(abx.tallies, frames_of=lambda item: vectors[levels, codes[item]].sum(1))

        def compute(batch: Sequence[list[Item]]) -> Iterable[list[abx.Tally]]:
            return map(tally, batch)

        done = self._work.each("abx", (self._key, tokens.key), contexts, compute)
        errors = abx.pair_errors(map(abx.Tally._make, itertools.chain.from_iterable(done.values())))
        return {f"abx_{mode}": intervals.mean(x, "ordered phone pairs", 100) for mode, x in errors.items()}
