"""A result for a terminal, as JSON, and in Markdown, CSV and LaTeX. Users' text stays text in each."""

import csv
import io
import re
import tomllib
from collections.abc import Sequence
from typing import Any, NamedTuple

from audiolm_jax import paths
from audiolm_jax.storage import documents
from audiolm_jax.storage.results import Cell, Result, Score

Grid = list[list[str]]  # the first row is the header
_MOST_LISTED = 20  # unscored clips. The result's own file has them all
_DIGITS = {"bit_rate": 0, "visqol": 2, "voice": 2, "seconds": 3, "p": 4}
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {sign: f"\\{sign}" for sign in "#$%&_{}"}


class Table(NamedTuple):
    title: str
    grid: Grid
    notes: Sequence[tuple[str, str]] = ()


def printable(text: str) -> str:
    """On one line, and with no sign that a terminal would obey."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def _number(cell: Cell | None, column: str) -> str:
    if not isinstance(cell, Score):
        return "n/a" if cell else ""
    value, *ends = (f"{x:.{_DIGITS.get(column, 1)}f}" for x in (cell.value, *(cell.interval or ())))
    return f"{value} ({' to '.join(ends)})" if ends else value


def _counts(result: Result) -> str:
    found: dict[tuple[str, str], set[int]] = {}
    for cell in (cell for row in result.rows.values() for cell in row.cells.values()):
        if isinstance(cell, Score) and cell.count:
            found.setdefault((cell.unit, cell.method), set()).add(cell.count)
    return "; ".join(
        f"{method}, over {' or '.join(f'{count:,}' for count in sorted(counts))} {unit}"
        for (unit, method), counts in found.items()
    )


def notes(result: Result) -> list[tuple[str, str]]:
    reasons = (cell for row in result.rows.values() for cell in row.cells.values() if isinstance(cell, str))
    unscored = [f"{name} ({reason})" for name, reason in list(result.unscored.items())[:_MOST_LISTED]]
    if len(result.unscored) > _MOST_LISTED:
        unscored.append(f"the others are in {result.table}.json")
    found = [
        ("Data", result.data),
        ("Protocol", result.protocol),
        ("95% intervals", _counts(result)),
        *(("n/a", reason) for reason in dict.fromkeys(reasons)),
        (f"Not scored ({len(result.unscored):,})", "; ".join(unscored)),
        *(("Unlike the paper", departure) for departure in result.departures),
        ("Checkpoints", "; ".join(f"{name}: {x}" for name, x in result.checkpoints.items())),
        ("Tools", "; ".join(f"{name} {x}" for name, x in result.tools.items())),
    ]
    return [(name, text) for name, text in found if text]


def ours(result: Result, run: str = "") -> Table:
    rows = [
        [x.label, *(_number(x.cells.get(key), key) for key in result.columns)] for x in result.rows.values()
    ]
    title = f"{result.title}: {run}" if run else result.title
    return Table(title, [["", *result.columns.values()], *rows], notes(result))


def papers() -> dict[str, Table]:
    """What the papers report, by table."""
    found = tomllib.loads((paths.shipped("data") / "papers.toml").read_text(encoding="utf-8"))
    return {name: Table(f"Reported in {table['source']}", table["rows"]) for name, table in found.items()}


def as_json(result: Result) -> dict[str, Any]:
    """The stored result, and at its top each row's values by column."""
    values = {
        key: {name: x.value if isinstance(x, Score) else None for name, x in row.cells.items()}
        for key, row in result.rows.items()
    }
    return values | documents.to_json(result)


def plain(table: Table) -> str:
    grid = [list(map(printable, row)) for row in table.grid]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in grid]
    remarks = [printable(f"{name}: {text}") for name, text in table.notes]
    return "\n".join([printable(table.title), "", *lines, *([""] if remarks else []), *remarks])


def beside_paper(result: Result) -> str:
    return "\n\n".join(map(plain, filter(None, [ours(result), papers().get(result.table)])))


def markdown(table: Table) -> str:
    def text(x: str) -> str:
        # Colons and at signs too, or an address would become a link.
        return re.sub(r"([\\`*_{}\[\]<>#|&~$!@:]|(?<=www)\.)", r"\\\1", printable(x))

    header, *rows = ("| " + " | ".join(map(text, row)) + " |" for row in table.grid)
    remarks = [f"- {text(name)}: {text(x)}" for name, x in table.notes]
    return "\n".join(
        [f"## {text(table.title)}", "", header, "|---" * len(table.grid[0]) + "|", *rows, "", *remarks, ""]
    )


def latex(table: Table) -> str:
    def text(x: str) -> str:
        return printable(x).translate(str.maketrans(_LATEX))

    header, *rows = (" & ".join(map(text, row)) + r" \\" for row in table.grid)
    columns = "l" + "r" * (len(table.grid[0]) - 1)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{text(table.title)}}}",
        rf"\begin{{tabular}}{{{columns}}}",
    ]
    lines += [r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", r"\end{table}"]
    return "\n".join([*lines, *(f"% {text(name)}: {text(x)}" for name, x in table.notes), ""])


def spreadsheet(runs: Sequence[tuple[str, Result]]) -> str:
    """CSV, with a line for each cell."""

    def text(x: Any) -> Any:
        """A spreadsheet would run what opens like a formula."""
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(x)) if isinstance(x, str) else x

    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    about = ["data", "protocol", "departures", "checkpoints", "tools", "unscored"]
    writer.writerow(
        ["run", "row", "column", "value", "low", "high", "count", "unit", "interval", "reason", *about]
    )
    for run, result in runs:
        pairs = ("; ".join(map(" ".join, x.items())) for x in (result.checkpoints, result.tools))
        shared = [result.data, result.protocol, " | ".join(result.departures), *pairs, len(result.unscored)]
        for row in result.rows.values():
            for column, x in row.cells.items():
                if isinstance(x, Score):
                    fields = [x.value, *(x.interval or ("", "")), x.count or "", x.unit, x.method, ""]
                else:
                    fields = [*[""] * 6, x]
                writer.writerow(map(text, [run, row.label, result.columns[column], *fields, *shared]))
    return file.getvalue()
