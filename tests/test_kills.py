"""A few of the trials in kills.py."""

import subprocess
import sys

import pytest
from builders import ROOT, slow


def trials(*arguments, prefix=()):
    command = [*prefix, sys.executable, ROOT / "tests/kills.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.parametrize("commands", [("tokenize", "train"), slow(("export", "eval", "run", "generate"))])
def test_kills_at_seeded_moments_lose_nothing(commands, tmp_path):
    assert trials("--kills=2", tmp_path, *commands) == [f"{x}: 2 kills, and nothing lost" for x in commands]


@pytest.mark.slow
def test_a_full_disk_gets_one_sentence_and_loses_nothing(tmp_path):
    found = trials("--kills=1", "--full-disk", tmp_path, "tokenize", "train", prefix=["unshare", "-rm"])
    assert found == [f"{x}: 1 full disks, and nothing lost" for x in ("tokenize", "train")]
