"""A corpus: the recordings of a folder, a manifest or a TFDS data set, in their splits."""

import dataclasses
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from audiolm_jax import audio, files
from audiolm_jax.data import folders, held_out, manifests
from audiolm_jax.data.archives import LIBRI_LIGHT_SETS
from audiolm_jax.data.recordings import Recording
from audiolm_jax.errors import UserError, suggestion
from audiolm_jax.paths import Location, in_bucket
from audiolm_jax.storage import tensors
from audiolm_jax.storage.records import Split

log = logging.getLogger(__name__)

DOWNLOADING = ".downloading"  # holds what a download needs to go on
_MEASURED, _MEASURED_AT_ONCE = 256, 16  # the other recordings' lengths follow from their sizes


@dataclasses.dataclass(frozen=True)
class Corpus:
    splits: dict[Split, list[Recording]]
    seconds: dict[str, float]  # of each recording, and in a large corpus mostly estimated
    skipped: dict[str, str]  # file: reason

    def seconds_in(self, recordings: Sequence[Recording]) -> float:
        return sum(self.seconds[recording.source] for recording in recordings)

    @property
    def fingerprint(self) -> str:
        return tensors.fingerprint([[(r.source, r.size) for r in split] for split in self.splits.values()])


def _tfds(root: Location, listing: Mapping[str, int]) -> list[Recording] | None:
    if not {"dataset_info.json", "features.json"} <= listing.keys():
        return None
    from audiolm_jax.data import tfds_audio

    return tfds_audio.recordings(str(root))


def _maestro(root: Location, listing: Mapping[str, int]) -> list[Recording] | None:
    tables = [name for name in listing if re.fullmatch(r"([^/]+/)?maestro-v[\d.]+\.csv", name)]
    return manifests.recordings(root / tables[-1]) if tables else None


# Each gives a folder's recordings, from its files' sizes, or None if it is not its kind. Users may add to it.
LAYOUTS: list[Callable[[Location, Mapping[str, int]], list[Recording] | None]] = [_tfds, _maestro]


def _recordings(root: Location, leave_out: Location | None) -> list[Recording]:
    if not root.exists():
        raise UserError(f"The audio folder {root} does not exist. Check --audio.")
    if not root.is_dir():
        if root.suffix.lower() not in manifests.SUFFIXES:
            raise UserError(
                f"{root} is a file. Give its folder, or a manifest ({', '.join(manifests.SUFFIXES)})."
            )
        return manifests.recordings(root)
    for folder in [root, *root.parents][: min(3, len(root.parts) - 2) if in_bucket(root) else 3]:
        if any(folder.glob(f"{DOWNLOADING}/*")):
            raise UserError(f"A download into {folder} is unfinished. Run the same download command again.")
    listing = files.listing(root, leave_out)
    return next(filter(None, (layout(root, listing) for layout in LAYOUTS)), None) or folders.recordings(
        root, listing
    )


def _chosen(recordings: list[Recording], subsets: Sequence[str], root: Location) -> list[Recording]:
    """Those of the named subsets, or else all but test sets."""
    if subsets:
        wanted = {name for subset in subsets for name in LIBRI_LIGHT_SETS.get(subset, [subset])}
        found = {recording.subset for recording in recordings if recording.subset}
        if missing := wanted - found:
            raise UserError(
                f"{root} has no subset {min(missing)}.{suggestion(min(missing), [*found, *LIBRI_LIGHT_SETS])}"
            )
        return [recording for recording in recordings if recording.subset in wanted]
    used = [recording for recording in recordings if recording.role != "unused"] or recordings
    if unused := {str(r.subset) for r in recordings} - {str(r.subset) for r in used}:
        log.info("Left out %s. To use such a part, name it with --subset.", ", ".join(sorted(unused)))
    return used


def _header(recording: Recording) -> float | str:
    try:
        return recording.seconds()
    except audio.UnreadableAudio as error:
        return error.reason


def listed(
    root: Location, subsets: Sequence[str] = (), leave_out: Location | None = None, usual: Sequence[str] = ()
) -> list[Recording]:
    """Unread. With no `subsets`, it takes those of the `usual` ones that the corpus has, if any."""
    found = _recordings(root, leave_out)
    present = [name for name in usual if any(recording.subset == name for recording in found)]
    recordings = _chosen(found, subsets or present, root)
    if not recordings:
        raise UserError(
            f"There are no audio files in {root} (such as .wav, .flac, .mp3, .m4a or .ogg). Check --audio."
        )
    return recordings


def scan(root: Location, subsets: Sequence[str] = (), leave_out: Location | None = None) -> Corpus:
    """Reads only a few headers. A local folder `leave_out` is not searched."""
    recordings = listed(root, subsets, leave_out)
    sample = recordings[:: -(-len(recordings) // _MEASURED)]
    with ThreadPoolExecutor(_MEASURED_AT_ONCE) as pool:
        headers = dict(zip(sample, pool.map(_header, sample), strict=True))
    skipped = {r.source: header for r, header in headers.items() if isinstance(header, str)}
    measured = {r: header for r, header in headers.items() if not isinstance(header, str)}
    if not measured:
        source, reason = next(iter(skipped.items()))
        raise UserError(f"No file in {root} can be read as audio. The first is {source}: {reason}.")
    seconds_a_byte = sum(measured.values()) / max(1, sum(recording.size for recording in measured))
    recordings = [recording for recording in recordings if recording.source not in skipped]
    seconds = {r.source: measured.get(r, r.size * seconds_a_byte) for r in recordings}
    splits: dict[Split, list[Recording]] = {"train": [], "validation": []}
    for recording, held in zip(recordings, held_out.choose(recordings, seconds), strict=True):
        splits["validation" if held else "train"].append(recording)
    return Corpus(splits, seconds, skipped)
