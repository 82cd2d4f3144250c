"""Fills a table for a bundle, in a folder that keeps the work and the results."""

import dataclasses
import importlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from audiolm_jax import hosts
from audiolm_jax.errors import UserError, validated
from audiolm_jax.evaluation.sheet import Sheet
from audiolm_jax.evaluation.subject import Subject
from audiolm_jax.evaluation.tables import TABLES
from audiolm_jax.evaluation.work import Work
from audiolm_jax.paths import Location, resolved
from audiolm_jax.storage import lease, results

log = logging.getLogger(__name__)

SUFFIX, DIAGNOSIS, _WORK = "-eval", "diagnosis", "work"


def default_folder(bundle: Location) -> Location:
    bundle = resolved(bundle)
    return bundle.with_name(bundle.name + SUFFIX)


def work_in(out: Location) -> Work:
    return Work(out / _WORK)


def require_own(out: Location, table: str) -> None:
    """Refuses to replace a file that is no result."""
    path = out / f"{table}.json"
    if path.exists() and not results.is_result(path):
        raise UserError(f"The result would overwrite {path}. Choose another --out.")


def _save(sheet: Sheet, result: results.Result, out: Location) -> None:
    for example, utterance in sheet.examples:
        utterance.read().save(results.example_path(out, result.table, example))
    results.write(out, result)


def evaluate(
    subject: Subject, table: str, given: Mapping[str, Any], out: Location, departures: Sequence[str] = ()
) -> results.Result:
    """`given` holds the fields of the table's `Settings` that are not to keep their defaults."""
    if table not in TABLES:
        raise UserError(f"There is no table {table}. Choose one of {', '.join(TABLES)}.")
    module = importlib.import_module(TABLES[table])
    for name in sorted(given.keys() - {field.name for field in dataclasses.fields(module.Settings)}):
        raise UserError(f"--{name.replace('_', '-')} has no effect on the table {table}.")
    settings = validated("setting", module.Settings, given)
    require_own(out, table)
    with lease.held_by_all(out):
        sheet = module.fill(subject, settings, out)
        sheet.departures += departures
        result = sheet.result(table)
        hosts.on_first(lambda: _save(sheet, result, out))
    return result
