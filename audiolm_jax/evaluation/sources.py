"""Where a table's audio comes from: the user's corpus, or else a built-in set."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import PositiveInt

from audiolm_jax import atomic, hosts
from audiolm_jax.data import corpus, spoken_sets
from audiolm_jax.data.recordings import Recording
from audiolm_jax.errors import UserError
from audiolm_jax.evaluation.utterances import Chosen, Rule, choose
from audiolm_jax.paths import Location, resolved
from audiolm_jax.storage.documents import TypedLocation

QUICK_CLIPS = 12
RUN_MANIFEST = "run.json"


@dataclasses.dataclass(frozen=True)
class DataSettings:
    audio: TypedLocation | None = None
    subset: tuple[str, ...] = ()
    clips: PositiveInt | None = None  # at most. The default is all, or a few of a built-in set
    held_out: bool = False

    def __post_init__(self) -> None:
        if (self.subset or self.held_out) and not self.audio:
            raise UserError("--subset and --held-out choose a part of --audio, and there is none.")


class Source(NamedTuple):
    name: str  # with no folder's location, since results get shared
    recordings: Sequence[Recording]
    usual: Sequence[str]  # the subsets of LibriSpeech that the paper used
    most: int | None

    def choose(self, rule: Rule, every: bool = False) -> Chosen:
        chosen = choose(self.recordings, rule, None if every else self.most)
        return chosen._replace(summary=f"{self.name}: {chosen.summary}")

    @property
    def against_paper(self) -> dict[str, tuple[object, object]]:
        return {"audio": (self.name, " + ".join(self.usual)), "clips": (self.most or "all", "all")}


def built_in(name: str, out: Location) -> Location:
    """The set, which is spoken into `out` when it is first needed."""
    folder = out / "sets" / name

    def speak() -> None:
        if not folder.exists() or atomic.half_filled(folder):
            with atomic.new_folder(folder) as draft:
                spoken_sets.WRITERS[name](draft)

    hosts.on_first(speak)
    return folder


def open_source(settings: DataSettings, out: Location, usual: Sequence[str]) -> Source:
    root = settings.audio or built_in(spoken_sets.SPEECH, out)
    if not root.exists():
        raise UserError(
            f"{root} does not exist. The paper's audio comes from: "
            f"audiolm download librispeech/{usual[0]} --out DIR"
        )
    own = out.parent if (out.parent / RUN_MANIFEST).exists() else out  # which may lie inside the corpus
    name = resolved(root).name + "".join(f", {subset}" for subset in settings.subset)
    most = settings.clips or (None if settings.audio else QUICK_CLIPS)
    if settings.held_out:
        return Source(
            f"{name}, held out", corpus.scan(root, settings.subset, own).splits["validation"], usual, most
        )
    recordings = corpus.listed(root, settings.subset, own, usual)
    is_usual = {recording.subset for recording in recordings} == set(usual)
    return Source(" + ".join(usual) if is_usual else name, recordings, usual, most)
