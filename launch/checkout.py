"""Packs this checkout for the workers."""

import io
import os
import shlex
import subprocess
import tarfile
from collections.abc import Sequence
from pathlib import Path

from audiolm_jax.errors import UserError

ROOT = Path(__file__).resolve().parents[1]
_MOST_BYTES = 200 << 20


def _files() -> list[Path]:
    """Those that git tracks or would track, so that new gin files and modules come along."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if listed.returncode:
        raise UserError(f"{ROOT} is no git checkout. Run git init there.")
    paths = [path for name in listed.stdout.split(b"\0") if (path := ROOT / os.fsdecode(name)).is_file()]
    if sum(path.stat().st_size for path in paths) > _MOST_BYTES:
        largest = max(paths, key=lambda path: path.stat().st_size)
        raise UserError(
            f"The checkout holds over {_MOST_BYTES >> 20} MB. Have git ignore files like {largest}."
        )
    return paths


def pack(folder: Path, variables: Sequence[str]) -> Path:
    """The values of the environment's `variables` travel inside, where no command line shows them."""
    for name in variables:
        if not name.isidentifier() or name not in os.environ:
            raise UserError(
                f"--env takes the name of a variable that is set here, and {name.partition('=')[0]} is none."
            )
    exports = "".join(f"export {name}={shlex.quote(os.environ[name])}\n" for name in variables).encode()
    packed = folder / "audiolm-checkout.tar.gz"
    packed.touch(0o600)
    with tarfile.open(packed, "w:gz", dereference=True) as archive:
        for path in _files():
            archive.add(path, f"checkout/{path.relative_to(ROOT).as_posix()}")
        entry = tarfile.TarInfo("environment")
        entry.size, entry.mode = len(exports), 0o600
        archive.addfile(entry, io.BytesIO(exports))
    return packed
