"""The public corpora that `download` knows. data/archives.toml lists them."""

import dataclasses
import re
import tomllib
from collections.abc import Sequence

from audiolm_jax.errors import UserError, suggestion
from audiolm_jax.paths import shipped

LIBRI_LIGHT_SETS = {
    "unlab-600": ["small"],
    "unlab-6k": ["small", "medium"],
    "unlab-60k": ["small", "medium", "large"],
}


@dataclasses.dataclass(frozen=True)
class Archive:
    name: str
    url: str
    checksum: str  # algorithm:hex
    kind: str  # tar, tar.gz or zip


def chosen(names: Sequence[str], url: str | None = None, checksum: str | None = None) -> list[Archive]:
    known = tomllib.loads((shipped("data") / "archives.toml").read_text())
    sets = {
        f"libri-light/{name}": [f"libri-light/{x}" for x in parts] for name, parts in LIBRI_LIGHT_SETS.items()
    }
    archives = []
    for name in dict.fromkeys(part for typed in names for part in sets.get(typed, [typed])):
        if name not in known:
            hint = suggestion(name, [*known, *sets]) or f" Choose from {', '.join([*known, *sets])}."
            raise UserError(f"There is no corpus {name}.{hint}")
        entry = known[name]
        archives.append(
            Archive(name, url or entry["url"], (checksum or entry["checksum"]).lower(), entry["kind"])
        )
    if (url or checksum) and len(archives) > 1:
        raise UserError("--url and --checksum are for one archive. Name one.")
    if checksum and not re.fullmatch(r"md5:[0-9a-f]{32}|sha256:[0-9a-f]{64}", checksum.lower()):
        raise UserError(f"--checksum takes md5:HEX or sha256:HEX, not {checksum}.")
    if url and not url.startswith(("http://", "https://")):
        raise UserError("--url must start with http:// or https://.")
    return archives
