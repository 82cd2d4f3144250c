"""JSON files that state their format and version, and hold one dataclass."""

import json
from typing import Annotated, Any, ClassVar, Protocol

import pydantic

from audiolm_jax import atomic
from audiolm_jax.errors import UserError, first_problem
from audiolm_jax.paths import Location, location

TypedLocation = Annotated[Location, pydantic.PlainValidator(location)]  # for a field that users type


class Document(Protocol):
    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]


def to_json(document: Document) -> dict[str, Any]:
    fields = pydantic.TypeAdapter(type(document)).dump_python(document, mode="json")
    return {"format": document.FORMAT, "version": document.VERSION, **fields}


def from_json[D: Document](kind: type[D], content: Any, origin: Location) -> D:
    if not isinstance(content, dict) or content.get("format") != kind.FORMAT:
        raise UserError(f"{origin} is not in the format {kind.FORMAT}.")
    if content.get("version") != kind.VERSION:
        raise UserError(
            f"{origin} has version {content.get('version')} of the format {kind.FORMAT}, and this release "
            f"reads version {kind.VERSION}. Upgrade audiolm-jax."
        )
    try:
        return pydantic.TypeAdapter(kind).validate_python(content)
    except pydantic.ValidationError as error:
        raise UserError(f"{origin} is damaged, or past a limit ({first_problem(error)}).") from error


def read_json(path: Location) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error


def write(path: Location, document: Document) -> None:
    atomic.write_text(path, json.dumps(to_json(document), indent=1) + "\n")


def read[D: Document](path: Location, kind: type[D]) -> D:
    try:
        return from_json(kind, read_json(path), path)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        cause = f"it has no {path.name}" if path.parent.is_dir() else "there is no such folder"
        raise UserError(
            f"Cannot open {path.parent} as {kind.FORMAT.replace('-', ' ')}: {cause}. Check the path."
        ) from error


def differences(old: Document, new: Document) -> str:
    """The fields in which two documents differ, for a message."""

    def compare(name: str, before: Any, after: Any) -> list[str]:
        if isinstance(before, dict) and isinstance(after, dict):
            keys = before | after
            return [
                line for key in keys for line in compare(f"{name}.{key}", before.get(key), after.get(key))
            ]
        return [] if before == after else [f"{name[1:]} was {before!r} and is now {after!r}"]

    return "; ".join(compare("", to_json(old), to_json(new)))
