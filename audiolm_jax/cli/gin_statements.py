"""Reads gin files and flags into one list of bindings, in the order in which they win."""

import argparse
import dataclasses
import tokenize
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
from gin import config_parser

from audiolm_jax import paths, text_files
from audiolm_jax.cli import configurables, gin_flags
from audiolm_jax.errors import UserError, suggestion
from audiolm_jax.paths import Location

COMMAND_LINE = "the command line"


@dataclasses.dataclass(frozen=True)
class Binding:
    scope: str
    selector: str  # a macro's name, or a configurable's full one
    parameter: str  # empty for a macro
    value: Any
    origin: str

    @property
    def key(self) -> tuple[str, str, str]:
        return self.scope, self.selector, self.parameter

    @property
    def name(self) -> str:
        name = f"{self.selector.rpartition('.')[2]}.{self.parameter}" if self.parameter else self.selector
        return f"{self.scope}/{name}" if self.scope else name


class _Delegate(gin.config.ParserDelegate):
    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Any:
        configurables.full_selector(scoped_selector.rpartition("/")[2])
        return super().configurable_reference(scoped_selector, evaluate)


class Reader:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags = flags
        self._folders = [Path(), *flags.gin_search_paths, paths.shipped("gin")]
        self.imports: list[str] = list(flags.import_module)

    def given(self) -> list[Binding]:
        """What the user's flags say."""
        from_files = [binding for name in self._flags.gin_file for binding in self.file(name)]
        return from_files + [
            b for text in self._flags.gin_bindings for b in self._parse(text, COMMAND_LINE, ())
        ]

    def _find(self, name: str | Path, folders: Sequence[Location]) -> Location:
        typed = paths.location(name)
        for path in [typed] if typed.is_absolute() else (folder / typed for folder in folders):
            if path.is_file():
                return paths.resolved(path)
        top = paths.shipped("gin")
        shipped = (path.relative_to(top).as_posix() for path in top.rglob("*.gin"))
        raise UserError(f"There is no gin file {name}.{suggestion(str(name), shipped)}")

    def file(self, name: str | Path, including: tuple[Location, ...] = ()) -> list[Binding]:
        """A shipped file includes only shipped ones. Any other may also name its own neighbours."""
        shipped, folders = self._folders[-1], self._folders
        if including:
            beside = including[-1].parent
            folders = [shipped] if shipped in including[-1].parents else [*folders[:-1], beside, shipped]
        path = self._find(name, folders)
        if path in including:
            raise UserError(f"{path} includes itself.")
        return list(self._parse(text_files.read(path), str(path), (*including, path)))

    def _parse(self, text: str, origin: str, including: tuple[Location, ...]) -> Iterator[Binding]:
        try:
            for statement in config_parser.ConfigParser(text, _Delegate()):
                if isinstance(statement, config_parser.IncludeStatement):
                    yield from self.file(statement.filename, including)
                elif isinstance(statement, config_parser.ImportStatement):
                    if statement.is_from or statement.alias:
                        raise UserError(
                            f"In {origin}, write plain imports: dynamic registration is not supported."
                        )
                    gin_flags.import_module(statement.module)
                    self.imports.append(statement.module)
                elif isinstance(statement, config_parser.BindingStatement):
                    scope, selector, parameter, value, _ = statement
                    selector = configurables.full_selector(selector, parameter) if parameter else selector
                    yield Binding(scope, selector, parameter, value, origin)
        except UserError as error:  # gin adds lines of its own
            raise UserError(str(error).splitlines()[0]) from error
        except SyntaxError as error:
            reason = str(error.msg).splitlines()[0].rstrip(".")
            raise UserError(f"Cannot read {(error.text or '').strip()!r} in {origin}: {reason}.") from error
        except tokenize.TokenError as error:
            raise UserError(f"Cannot read {origin}: a bracket or a quote is left open.") from error
