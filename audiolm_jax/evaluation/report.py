"""One page with the tables, losses and audio of one run or several, and the same tables as text."""

import collections
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from audiolm_jax import atomic, audio
from audiolm_jax.errors import UserError
from audiolm_jax.evaluation import evaluate, figures, table_text
from audiolm_jax.evaluation.pages import render
from audiolm_jax.evaluation.table_text import Table, printable
from audiolm_jax.paths import Location, resolved
from audiolm_jax.storage import bundles, documents, results
from audiolm_jax.storage.results import Result
from audiolm_jax.training import logs

log = logging.getLogger(__name__)

PAGE = "report.html"
_OWN = b'<meta name="generator" content="audiolm-jax">'
_MOST_PLAYERS, _LONGEST_SECONDS = 12, 30  # of a folder, and of each


class _Player(NamedTuple):
    label: str
    text: str
    sound: str
    spectrogram: str


class _Section(NamedTuple):
    key: str
    title: str
    tables: list[tuple[str, Table]]
    paper: Table | None


def _player(path: Location, label: str, text: str = "") -> _Player:
    clip = audio.read_clip(path, seconds=_LONGEST_SECONDS)
    return _Player(printable(label), printable(text), figures.sound(clip), figures.spectrogram(clip))


def _is_current(result: Result, folder: Location) -> bool:
    """Whether it is of the bundle that its folder is named after, if there is one."""
    path = folder.with_name(folder.name.removesuffix(evaluate.SUFFIX)) / bundles.MANIFEST
    stages = documents.read(path, bundles.BundleManifest).stages if path.exists() else {}
    return all(
        x.fingerprint in result.checkpoints[name] for name, x in stages.items() if name in result.checkpoints
    )


@dataclasses.dataclass
class _Run:
    """A folder of `run`, of `eval` or of `train`, or a bundle."""

    name: str
    root: Location

    def __post_init__(self) -> None:
        if not self.root.is_dir():
            raise UserError(f"There is no folder {self.root}.")
        beside = evaluate.default_folder(self.root)
        self._folders = [self.root, *sorted(x for x in self.root.glob("[!.]*") if x.is_dir()), beside]

    def results(self) -> Iterator[tuple[str, Location, Result]]:
        found = [(folder, result) for folder in self._folders for result in results.found_in(folder)]
        several = len({folder for folder, _ in found}) > 1
        for folder, result in found:
            name = f"{self.name}/{printable(folder.name)}" if several else self.name
            yield name if _is_current(result, folder) else f"{name} (an earlier export)", folder, result

    def metrics(self) -> dict[str, list[dict[str, float]]]:
        folders = [*self._folders, *sorted(self.root.glob("models/[!.]*"))]
        return {folder.name: rows for folder in folders if (rows := logs.read_metrics(folder))}

    def players(self) -> Iterator[tuple[str, _Player]]:
        for folder in (parent / name for parent in self._folders for name in ("samples", evaluate.DIAGNOSIS)):
            for path in sorted(folder.glob("[!.]*.wav"))[:_MOST_PLAYERS]:
                yield f"{self.name}: {folder.name}", _player(path, path.stem.replace("_", " "))
        for name, folder, result in self.results():
            for example in result.examples:
                path = results.example_path(folder, result.table, example)
                player = _player(path, result.rows[example.row].label, example.text)
                yield f"{name}: {result.table}, {printable(example.clip)}", player


def _names(roots: Sequence[Location]) -> list[str]:
    """The shortest ends of their paths that tell them apart."""
    depth = 1
    while len(set(names := ["/".join(root.parts[-depth:]) for root in roots])) < len(roots):
        depth += 1
    return list(map(printable, names))


def _write_tables(
    key: str, found: Sequence[tuple[str, Result]], paper: Table | None, folder: Location
) -> None:
    tables = [*(table_text.ours(result, run) for run, result in found), *([paper] if paper else [])]
    atomic.write_text(folder / f"{key}.md", "\n".join(map(table_text.markdown, tables)))
    atomic.write_text(folder / f"{key}.tex", "\n".join(map(table_text.latex, tables)))
    atomic.write_text(folder / f"{key}.csv", table_text.spreadsheet(found))


def write_report(folders: Sequence[Location], page: Location) -> None:
    """The tables go into a folder beside the page."""
    if page.exists() and _OWN not in page.read_bytes():
        raise UserError(f"The report would overwrite {page}, which is no report. Choose another --out.")
    roots = list(dict.fromkeys(map(resolved, folders)))
    papers = table_text.papers()
    found: dict[str, list[tuple[str, Result]]] = collections.defaultdict(list, {key: [] for key in papers})
    metrics: dict[str, dict[str, list[dict[str, float]]]] = collections.defaultdict(dict)
    players = collections.defaultdict(list)
    for run in map(_Run, _names(roots), roots, strict=True):
        scored, trained, heard = list(run.results()), run.metrics(), list(run.players())
        if not (scored or trained or heard):
            raise UserError(
                f"{run.root} holds no results, losses or samples. Give the --out of run or of eval."
            )
        for name, _, result in scored:
            found[result.table].append((name, result))
        for stage, rows in trained.items():
            metrics[stage][run.name] = rows
        for heading, player in heard:
            players[heading].append(player)

    sections, tables = [], page.with_name(f"{page.stem}-tables")
    for key, each in filter(lambda item: item[1], found.items()):
        _write_tables(key, each, papers.get(key), tables)
        sections.append(
            _Section(key, each[0][1].title, [(x, table_text.ours(y)) for x, y in each], papers.get(key))
        )
    curves = {printable(stage): figures.losses(stage, runs) for stage, runs in metrics.items()}
    atomic.write_text(
        page, render("report.html", runs=_names(roots), sections=sections, curves=curves, players=players)
    )
    log.info("Wrote %s%s.", page, f" and {tables}" if sections else "")
