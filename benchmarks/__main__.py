"""The paper-size coarse stage beside audiolm-pytorch, on this machine's CPU. It needs about 16 GB of memory.

Each measurement runs alone, in a new process. The peer counts with its faster compute type.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

from audiolm_jax import runtime

_ROOT = Path(__file__).parents[1]
_PEERS, _REQUIREMENTS = _ROOT / ".venv-peers", _ROOT / "benchmarks/peers.txt"
_UNITS = {"train": ("s a step", 1), "decode": ("ms a token", 1000)}


def _install_peers() -> None:
    """Beside the environment and not into it, since they would bring gigabytes that this work never uses."""
    if not (_PEERS / "audiolm_pytorch").exists():
        install = ["install", "--quiet", "--no-deps", f"--target={_PEERS}", f"--requirement={_REQUIREMENTS}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)


def _measured(side: str, work: str, *setting: str) -> dict[str, float]:
    env = os.environ | ({"PYTHONPATH": str(_PEERS)} if side == "peer" else {})
    command = [sys.executable, "-m", f"benchmarks.{side}", work, *setting]
    result = json.loads(subprocess.check_output(command, cwd=_ROOT, env=env).splitlines()[-1])
    unit, scale = _UNITS[work]
    figures = f"{result['seconds'] * scale:8.1f} {unit:11}{result['gigabytes']:6.1f} GB"
    print(f"{work:8}{side:6}{' '.join(setting):26}{figures}", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", choices=_UNITS)
    only, fastest, verdicts = parser.parse_args().only, runtime.fastest_compute_type(), []
    _install_peers()
    for work in [only] if only else _UNITS:
        ours = _measured("ours", work, fastest, "--reuse-memory")  # as the commands run
        # Decoding is bound by memory, where the type with the faster products need not win.
        dtypes = dict.fromkeys([fastest, "float32"] if work == "decode" else [fastest])
        for label, flags in (("the peer", []), ("the peer on our allocator settings", ["--reuse-memory"])):
            peers = [_measured("peer", work, dtype, *flags) for dtype in dtypes]
            speed, memory = (min(peer[key] for peer in peers) / ours[key] for key in ("seconds", "gigabytes"))
            verdicts.append(
                f"{work}: {speed:.1f} times as fast as {label}, in {1 / memory:.2f} of its memory"
            )
    print("\n".join(["", *verdicts]))


main()
