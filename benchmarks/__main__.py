"""audiolm-jax beside its fastest peers and the machine's own limits, on the CPU or on one GPU."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import comparison, startup, turns
from benchmarks.works import WORKS

_NAMES = [*WORKS, "startup"]
_NEED_TOKENIZERS = {"tokenize", "codec_encode", "codec_decode", "startup"}
_VERDICTS = {True: "met", False: "missed", None: ""}


def _flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(_NAMES)}")
    parser.add_argument("--json", action="store_true", help="print one JSON object, and the table to stderr")
    parser.add_argument("--bundle", type=Path, help="for startup; default: one of the demo's shape")
    parser.add_argument(
        "--tune-peer", action="store_true", help="give the peers our commands' allocator settings"
    )
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(_NAMES):
        parser.error(f"There is no benchmark {min(unknown)}. Choose from {', '.join(_NAMES)}.")
    return flags


def _line(name: str, row: dict[str, Any]) -> str:
    if name == "startup":
        figures = f"--help {row['help_seconds']:.2f} s, generate {row['generate_seconds']:.1f} s"
    else:
        figures = (
            f"{row['size']:12}{row['seconds']:8.4g} s {row['peak_bytes'] / 1e9:4.1f} GB, the peer "
            f"{row['peer_seconds']:8.4g} s {row['peer_peak_bytes'] / 1e9:4.1f} GB: "
            f"{row['ratio']:4.1f} times"
        )
    return f"{name:18}{figures}, {row['compile_seconds']:3.0f} s to compile"


def _verdict_line(name: str, row: dict[str, Any]) -> str:
    share = "" if name == "startup" else f"{row['size']:12}{row['share_of_limit']:4.0%} of the limit  "
    return f"{name:18}{share}{_VERDICTS[row['met']]}"


def _rows(name: str, flags: argparse.Namespace, folder: str, limits: turns.Side) -> Iterator[dict[str, Any]]:
    if name == "startup":
        yield startup.measured(Path(folder), flags.bundle)
        return
    work, machine = WORKS[name], limits.turns[-1]["work"]
    for size in work.sizes if machine["platform"] == "cpu" else work.gpu_sizes or work.sizes:
        setting = turns.Setting(name, size, machine["dtype"], folder, work.is_a_command)
        yield comparison.compared(setting, machine["platform"], flags.tune_peer and work.is_a_command)
        limits.take_turn()


def _worst(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The row with the lowest ratio, under the lowest share of any."""
    if len(rows) == 1:
        return rows[0]
    overall = {
        "share_of_limit": min(row["share_of_limit"] for row in rows),
        "met": all(row["met"] for row in rows),
    }
    return min(rows, key=lambda row: row["ratio"]) | overall | {"sizes": rows}


def main() -> None:
    flags = _flags()
    names, table = flags.names or _NAMES, sys.stderr if flags.json else sys.stdout
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    comparison.install_peers()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("AUDIOLM_CACHE", folder)  # so that nothing is compiled yet
        os.environ.update(TQDM_DISABLE="1", TF_CPP_MIN_LOG_LEVEL="2", LOGURU_LEVEL="ERROR")
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the peer shares the GPU
        if _NEED_TOKENIZERS & set(names):
            subprocess.run([sys.executable, "-m", "benchmarks.inputs", folder], cwd=turns.ROOT, check=True)
        with turns.started("limits", turns.Setting("limits", 0, "", folder, True)) as limits:
            machine = limits.take_turn()["work"]
            for name, rows in results.items():
                for row in _rows(name, flags, folder, limits):
                    rows.append(row)
                    print(_line(name, row), file=table, flush=True)
    machine["rates"] = comparison.best_rates(limits)
    rates = (
        f"{x / 1e9:,.0f} " + ("GB/s" if key == "bytes" else f"GFLOP/s in {key}")
        for key, x in machine["rates"].items()
    )
    print(f"{machine['device']}: {', '.join(rates)}", file=table)
    for name, rows in results.items():
        for row in rows:
            row.update({} if name == "startup" else comparison.verdict(name, row, machine["rates"]))
            print(_verdict_line(name, row), file=table)
    if flags.json:
        print(json.dumps({name: _worst(rows) for name, rows in results.items()} | {"machine": machine}))


if __name__ == "__main__":
    main()
