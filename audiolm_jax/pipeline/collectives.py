"""The collectives that one run of a compiled program makes, read from its HLO text."""

import collections
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_COLLECTIVE = re.compile(r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\(")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:body|calls|to_apply)=%([\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Traffic(NamedTuple):
    calls: int
    bytes: int  # of their results on one chip


def _bytes(shapes: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
        for bits, sizes in _ARRAY.findall(shapes)
    )


def collectives(hlo: str) -> dict[str, Traffic]:
    """By kind. One inside a loop counts once for each trip."""
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in found}
    totals: dict[str, Traffic] = collections.defaultdict(lambda: Traffic(0, 0))

    def visit(name: str, times: int) -> None:
        for line in bodies[name].splitlines():
            if match := _COLLECTIVE.search(line):
                calls, size = totals[match[2]]
                totals[match[2]] = Traffic(calls + times, size + times * _bytes(match[1]))
            trips = _TRIPS.search(line)
            for called in _CALLED.findall(line):
                visit(called, times * (int(trips[1]) if trips else 1))

    visit(next(name for entry, name, _ in found if entry), 1)
    return dict(sorted(totals.items()))
