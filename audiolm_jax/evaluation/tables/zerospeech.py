"""AudioLM's Table IV: does the model prefer words to non-words, and grammatical sentences to others?"""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Literal

import numpy as np

from audiolm_jax import atomic, hosts
from audiolm_jax.data import corpus, slm21, spoken_sets
from audiolm_jax.data.recordings import require_distinct_stems
from audiolm_jax.errors import Unsupported, UserError
from audiolm_jax.evaluation import intervals
from audiolm_jax.evaluation.likelihood import log_likelihoods
from audiolm_jax.evaluation.sheet import Sheet
from audiolm_jax.evaluation.sources import built_in
from audiolm_jax.evaluation.subject import Subject
from audiolm_jax.evaluation.utterances import Rule, Utterance, by_key, choose
from audiolm_jax.generation.cascade import for_decoding
from audiolm_jax.models.layout import StageName
from audiolm_jax.paths import Location, resolved
from audiolm_jax.storage.documents import TypedLocation
from audiolm_jax.storage.results import Cell

# Only a set with the real one's count of pairs takes its name.
_NAMES = {"lexical": (10_000, "sWUGGY", "word pairs"), "syntactic": (6_300, "sBLIMP", "sentence pairs")}
_ROWS = {
    "normalized": ("Divided by length", "submission"),
    "unnormalized": ("Not divided by length", "submission_unnormalized"),
}
_LONGEST_SECONDS = 120

Scores = dict[str, dict[str, float]]  # by row, then by stem


@dataclasses.dataclass(frozen=True)
class Settings:
    audio: TypedLocation | None = None
    subset: tuple[Literal["dev", "test"], ...] = ()  # dev is always scored. test only gives submission files


def preference(pairs: Iterable[slm21.Pair], scores: Mapping[str, float]) -> Cell:
    """How often the right one scores higher, with a tie as a half: over voices, and then over pairs."""
    groups = collections.defaultdict(list)
    for pair in pairs:
        if pair.right in scores and pair.wrong in scores:
            groups[pair.group].append((1 + np.sign(scores[pair.right] - scores[pair.wrong])) / 2)
    return intervals.percent([sum(x) / len(x) for x in groups.values()], "pairs")


def _scores(subject: Subject, name: StageName, root: Location, part: str, sheet: Sheet) -> Scores:
    tokens = subject.engine.layouts[name]
    recordings = corpus.listed(root / part)
    require_distinct_stems(recordings, f"The scores of {part} name")
    chosen = choose(recordings, Rule(float(1 / tokens.frame_rate), _LONGEST_SECONDS))
    sheet.unscored |= {f"{part}/{clip}": reason for clip, reason in chosen.unscored.items()}
    tokens_of = subject.tokens(tokens.target.stream, chosen.utterances, tokens.frame_rate)
    stage = functools.cache(lambda: for_decoding(subject.engine.parts.stage(name)))

    def compute(batch: Sequence[Utterance]) -> list[tuple[float, int]]:
        return log_likelihoods(stage(), list(map(tokens_of, batch)))

    stored = subject.engine.parts.manifest.stages[name]
    done = subject.work.each(
        "likelihood", (stored.fingerprint, stored.model), by_key(chosen.utterances), compute
    )
    found = {PurePosixPath(x.name).stem: done[x.key] for x in chosen.utterances}
    return {
        "normalized": {stem: total / count for stem, (total, count) in found.items()},
        "unnormalized": {stem: total for stem, (total, _) in found.items()},
    }


def _write_submission(out: Location, part: str, scores: Scores) -> None:
    for row, (_, folder) in _ROWS.items():
        lines = (f"{stem} {score!r}\n" for stem, score in sorted(scores[row].items()))
        atomic.write_text(out / folder / f"{part}.txt", "".join(lines))


def _label(kind: slm21.Kind, pairs: Sequence[slm21.Pair], root: Location, sheet: Sheet) -> str:
    usual, name, plain = _NAMES[kind]
    if (count := len({pair.group for pair in pairs})) == usual:
        return name
    own = f"Built-in {plain}" if root.name == spoken_sets.PAIRS else plain.capitalize()
    sheet.departures.append(f"{count:,} {own.lower()}, not the {usual:,} of {name}")
    return own


def fill(subject: Subject, settings: Settings, out: Location) -> Sheet:
    names = [name for name, tokens in subject.engine.layouts.items() if not tokens.source]
    if not names:
        raise Unsupported("The bundle has no semantic stage, whose likelihoods this table compares.")
    root = resolved(settings.audio or built_in(spoken_sets.PAIRS, out))
    kinds = [kind for kind in slm21.KINDS if (root / kind).exists()]
    if not kinds:
        raise UserError(f"{root} has no lexical or syntactic folder, so it is not sLM21. {slm21.WHERE}")
    gold = {kind: slm21.read_pairs(root / kind / "dev" / slm21.GOLD, kind) for kind in kinds}
    for folder in (root / kind / part for kind in kinds for part in settings.subset):
        if not folder.exists():
            raise UserError(f"There is no {folder}. {slm21.WHERE}")
    sheet = Sheet(
        "Preference for words and for grammatical sentences",
        {},
        f"A file's score is the {names[0]} stage's log-likelihood of its tokens. A pair counts 1 if the "
        "right file scores higher and a half on a tie, averaged over voices and then over pairs.",
        f"{root.name}: dev",
    )
    for kind, pairs in gold.items():
        label = _label(kind, pairs, root, sheet)
        columns = {str(kind): (f"{label} %", pairs)}
        if kind == "lexical":
            columns["lexical_in_vocabulary"] = (
                f"{label}, in vocabulary %",
                [x for x in pairs if x.in_vocabulary],
            )
        scores = {}
        for part in dict.fromkeys(["dev", *settings.subset]):
            scores[part] = _scores(subject, names[0], root, f"{kind}/{part}", sheet)
            hosts.on_first(functools.partial(_write_submission, out, f"{kind}/{part}", scores[part]))
        for stem in sorted(
            {x for pair in pairs for x in (pair.right, pair.wrong)} - scores["dev"]["normalized"].keys()
        ):
            sheet.unscored.setdefault(f"{kind}/dev/{stem}.wav", f"{slm21.GOLD} lists it, and it is missing")
        for row, (row_label, _) in _ROWS.items():
            with sheet.row(row, row_label) as cells:
                cells |= {key: preference(x, scores["dev"][row]) for key, (_, x) in columns.items()}
        sheet.columns |= {key: text for key, (text, _) in columns.items()}
    sheet.credit(subject, names[:1], samples=False)
    return sheet
