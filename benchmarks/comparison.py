"""One work at one size: both sides by turns, and the verdict by the machine's limits."""

import os
import subprocess
import sys
from typing import Any

from benchmarks import turns
from benchmarks.turns import ROOT, Setting, Side
from benchmarks.works import MET_SHARE, WORKS

_PEERS, _REQUIREMENTS = ROOT / ".venv-peers", ROOT / "benchmarks/peers.txt"


def install_peers() -> None:
    """Beside the environment and not into it, since they would bring gigabytes that this work never uses."""
    installed = _PEERS / _REQUIREMENTS.name
    if not installed.exists() or installed.read_text() != _REQUIREMENTS.read_text():
        install = ["install", "--quiet", "--no-deps", "--upgrade", f"--target={_PEERS}", f"-r{_REQUIREMENTS}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        installed.write_text(_REQUIREMENTS.read_text())


def _has_had_enough(sides: tuple[Side, Side]) -> bool:
    """A first turn also warms up, which only a very long one can afford to ignore."""
    count, spent = len(sides[0].turns), sum(side.spent for side in sides)
    return count >= 16 or spent > (10 if count > 2 else 40 if count > 1 else 200)


def _by_turns(ours: Setting, peer: Setting) -> tuple[Side, Side]:
    path = os.pathsep.join([str(_PEERS), *filter(None, [os.environ.get("PYTHONPATH")])])
    with turns.started("ours", ours) as us, turns.started("peer", peer, {"PYTHONPATH": path}) as them:
        while not _has_had_enough((us, them)):
            done = us.take_turn()["work"], them.take_turn()["work"]
            if done[0] != done[1]:
                raise RuntimeError(
                    f"{ours.name} is not the same work: ours did {done[0]}, and the peer {done[1]}."
                )
    return us, them


def compared(setting: Setting, platform: str, tune_peer: bool) -> dict[str, Any]:
    """The peer counts with its faster compute type."""
    work = WORKS[setting.name]
    dtypes = {setting.dtype, *(["float32"] if work.bound_by_memory and platform == "cpu" else [])}
    pairs = [_by_turns(setting, setting._replace(dtype=x, tune_allocator=tune_peer)) for x in dtypes]
    ours, peer = min(pairs, key=lambda pair: pair[1].best)
    return {
        "size": f"{setting.size} {work.unit}",
        "ratio": peer.best / ours.best,
        "seconds": ours.best,
        "peer_seconds": peer.best,
        "compile_seconds": sum(turn["compile_seconds"] for turn in pairs[0][0].turns),
        "peak_bytes": ours.turns[-1]["peak_bytes"],
        "peer_peak_bytes": peer.turns[-1]["peak_bytes"],
        "flops_per_second": sum(ours.needs["flops"].values()) / ours.best,
        "needs": ours.needs,
        "work": ours.turns[-1]["work"],
    }


def best_rates(limits: Side) -> dict[str, float]:
    """Of the whole run. Those of one slow spell would flatter a row, even to past its limit."""
    measured = [turn["work"]["rates"] for turn in limits.turns]
    return {key: max(rates[key] for rates in measured) for key in measured[0]}


def verdict(name: str, row: dict[str, Any], rates: dict[str, float]) -> dict[str, Any]:
    needs, target = row["needs"], WORKS[name].target
    products = sum(count / rates[dtype] for dtype, count in needs["flops"].items())
    share = max(products, needs["bytes"] / rates["bytes"]) / row["seconds"]
    return {"share_of_limit": share, "met": target and (row["ratio"] >= target or share >= MET_SHARE)}
