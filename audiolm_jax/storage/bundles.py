"""A bundle: one folder that generates with nothing else. It holds only JSON, safetensors and a model card."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from audiolm_jax import files, limits
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location, in_bucket, resolved
from audiolm_jax.storage import documents, tensors
from audiolm_jax.storage.results import Score

MANIFEST, CARD = "bundle.json", "README.md"
SEMANTIC_TOKENIZER, CODEC = "semantic_tokenizer", "codec"
DETECTOR = "detector"  # begins the names of its files
_LITTER = re.compile(r"\.DS_Store|\._.+|\..+\.partial")  # macOS's, and the drafts of a killed command


@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)]  # 0 takes the likeliest token
    top_k: Annotated[int, Field(ge=0, lt=2**31)] = 0  # 0 keeps all
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    spread: Annotated[float, Field(ge=0, le=1)] = 1.0  # of a code around the mean; 1 leaves it as drawn


@dataclasses.dataclass(frozen=True)
class BundledStage:
    model: dict[str, Any]  # a document in a format of its own
    step: int
    fingerprint: str  # of the weights
    sampling: Sampling
    departures: list[str]  # how its training differed from the paper's


@dataclasses.dataclass(frozen=True)
class BundleManifest:
    FORMAT: ClassVar[str] = "bundle"
    VERSION: ClassVar[int] = 1

    stages: dict[str, BundledStage]
    files: dict[str, int]  # the size of each but the manifest, the card and the detector


@dataclasses.dataclass(frozen=True)
class BundledDetector:
    FORMAT: ClassVar[str] = "detector"
    VERSION: ClassVar[int] = 1

    model: dict[str, Any]  # a document in a format of its own
    fingerprint: tensors.Fingerprint  # of the weights
    data: str  # what it was trained on
    accuracy: Score  # on the clips that were held out


def _unlisted(name: str) -> bool:
    return (
        name in (MANIFEST, CARD) or re.fullmatch(rf"{DETECTOR}(\.json|_\w+\.safetensors)", name) is not None
    )


def write_manifest(root: Location, stages: dict[str, BundledStage]) -> None:
    sizes = {name: size for name, size in files.listing(root).items() if not _unlisted(name)}
    documents.write(root / MANIFEST, BundleManifest(stages, sizes))


def _require_plain_files(root: Path) -> None:
    for folder, subfolders, names in root.walk():
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for path in (folder / name for name in names if not name.startswith(".")):  # links to folders too
            if not (path.is_file() and path.resolve().is_relative_to(root)):
                raise UserError(
                    f"{path} leads out of the bundle, or is no plain file. If you trust it, copy the bundle "
                    "with cp -RL."
                )


def read_manifest(root: Location) -> BundleManifest:
    """It refuses a bundle that is not whole, or that would have other files read."""
    if not in_bucket(root):
        _require_plain_files(Path(resolved(root)))
    advice = "Copy or export the bundle again."
    limits.require_within(
        f"The size of {root / MANIFEST}", files.size(root / MANIFEST), (0, limits.MANIFEST_BYTES), advice
    )
    manifest, sizes = documents.read(root / MANIFEST, BundleManifest), files.listing(root)
    for name, size in manifest.files.items():
        if sizes.get(name) != size:
            found = f"has {sizes[name]:,} bytes, and not {size:,}" if name in sizes else "is missing"
            raise UserError(f"In the bundle {root}, {name!r} {found}. {advice}")
    return manifest


def foreign_files(root: Path) -> list[Path]:
    """Those that someone else put there, hidden ones included. A link to a bundle is itself such a file."""
    if root.is_symlink():
        return [root]
    own = read_manifest(root).files
    shown = [root / name for name in files.listing(root) if name not in own and not _unlisted(name)]
    return shown + sorted(path for path in root.rglob(".*") if not _LITTER.fullmatch(path.name))


def write_weights(root: Location, name: str, weights: Mapping[str, np.ndarray]) -> str:
    """Returns their fingerprint."""
    tensors.write(root / f"{name}.safetensors", weights)
    return tensors.fingerprint(weights)


def read_weights(root: Location, name: str, fingerprint: str) -> dict[str, np.ndarray]:
    path = root / f"{name}.safetensors"
    weights = tensors.read(path)
    if tensors.fingerprint(weights) != fingerprint:
        raise UserError(
            f"{path} does not hold the weights that were exported there. Export the bundle again."
        )
    return weights
