import contextlib

import pytest

from benchmarks import __main__ as command
from benchmarks import comparison, ours_models, turns, works


class Scripted(turns.Side):
    def __init__(self, seconds, work, flops=0):
        self.turns, self.spent, self.needs = [], 0, {"flops": {"float32": flops}, "bytes": 0}
        self._turn = {"seconds": seconds, "compile_seconds": 0, "work": work, "peak_bytes": 1}

    def take_turn(self):
        self.turns.append(self._turn)
        return self._turn


def compared(monkeypatch, rates=(100,), **sides):
    monkeypatch.setattr(turns, "started", lambda module, *_: contextlib.nullcontext(sides[module]))
    limits = Scripted(0, {})
    limits.turns = [{"work": {"rates": {"float32": rate, "bytes": 1}}} for rate in rates]
    row = comparison.compared(turns.Setting("train_fine", 1, "float32", "", True), "cpu", False)
    return row | comparison.verdict("train_fine", row, comparison.best_rates(limits))


@pytest.mark.parametrize(("peer", "flops", "met"), [(5, 20, True), (3, 170, True), (3, 150, False)])
def test_a_row_is_met_by_its_ratio_or_by_its_share_of_the_limit(monkeypatch, peer, flops, met):
    row = compared(monkeypatch, ours=Scripted(2, {}, flops), peer=Scripted(peer, {}))
    assert (row["ratio"], row["share_of_limit"], row["met"]) == (peer / 2, flops / 200, met)


@pytest.mark.parametrize("rates", [(50, 50, 100), (100, 50, 50), (50, 100, 50)])
def test_a_slow_spell_of_the_machine_flatters_no_row(monkeypatch, rates):
    row = compared(monkeypatch, rates, ours=Scripted(2, {}, 120), peer=Scripted(3, {}))
    assert (row["share_of_limit"], row["met"]) == (0.6, False)


def test_sides_that_did_different_work_are_not_compared(monkeypatch):
    with pytest.raises(RuntimeError, match="not the same work"):
        compared(monkeypatch, ours=Scripted(1, {"targets": 3}), peer=Scripted(2, {"targets": 4}))


def test_a_name_reports_its_worst_size():
    rows = [
        {"ratio": 3, "share_of_limit": 0.2, "met": True},
        {"ratio": 1, "share_of_limit": 0.5, "met": False},
    ]
    assert command._worst(rows) == {"ratio": 1, "share_of_limit": 0.2, "met": False, "sizes": rows}


@pytest.mark.parametrize(
    ("name", "work"),
    [("decode", {"context": 1450, "tokens": 40}), ("soundstorm", {"passes": 27, "tokens": 1200})],
)
def test_our_side_does_the_stated_work(monkeypatch, name, work):
    for size, value in {"LAYERS": 1, "WIDTH": 16, "HEADS": 1}.items():
        monkeypatch.setattr(works, size, value)
    assert ours_models.WORKS[name](turns.Setting(name, 2, "float32", "", False)).run() == work
