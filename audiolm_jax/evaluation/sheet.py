"""A table while it is being filled."""

import contextlib
import dataclasses
import importlib.metadata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from audiolm_jax.errors import Unsupported
from audiolm_jax.evaluation.subject import Subject
from audiolm_jax.evaluation.utterances import Utterance
from audiolm_jax.generation.sampling import TEMPERATURES, Settings
from audiolm_jax.models.layout import StageName
from audiolm_jax.storage.results import Cell, Example, Result, Row

_EXAMPLE_CLIPS = 2


@dataclasses.dataclass
class Sheet:
    title: str
    columns: dict[str, str]
    protocol: str
    data: str
    departures: list[str] = dataclasses.field(default_factory=list)
    unscored: dict[str, str] = dataclasses.field(default_factory=dict)
    rows: dict[str, Row] = dataclasses.field(default_factory=dict)
    checkpoints: dict[str, str] = dataclasses.field(default_factory=dict)
    tools: dict[str, str] = dataclasses.field(default_factory=dict)
    examples: list[tuple[Example, Utterance]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.uses("audiolm-jax", "jax")

    @contextlib.contextmanager
    def row(self, key: str, label: str, columns: Iterable[str] | None = None) -> Iterator[dict[str, Cell]]:
        """Yields the cells to fill. If the work is `Unsupported`, those `columns` left get the reason."""
        cells = self.rows.setdefault(key, Row(label, {})).cells
        try:
            yield cells
        except Unsupported as error:
            cells |= {name: str(error).rstrip(".") for name in columns or self.columns if name not in cells}

    def uses(self, *packages: str) -> None:
        self.tools |= {name: importlib.metadata.version(name) for name in packages}

    def compare(self, settings: Mapping[str, tuple[object, object]]) -> None:
        """Notes each setting whose first value is not its second, the paper's."""
        self.departures += [f"{name}: {x}, not {y}" for name, (x, y) in settings.items() if x != y]

    def credit(
        self, subject: Subject, stages: Sequence[StageName], samples: bool = True, owner: str = ""
    ) -> None:
        """Records the stages that the numbers come from, and how they differ from the paper's."""
        for name in stages:
            stored, settings = subject.engine.parts.manifest.stages[name], subject.settings[name]
            self.checkpoints[owner + name] = f"step {stored.step}, weights {stored.fingerprint}"
            usual = Settings(TEMPERATURES[name], 0, 1.0)._asdict()
            unusual = [f"{key} {x}" for key, x in settings._asdict().items() if samples and x != usual[key]]
            self.departures.append(f"{owner}{name} stage: {'; '.join([*stored.departures, *unusual])}")
            if name == "coarse" and not subject.engine.layouts[name].semantic:
                self.departures += subject.engine.parts.codec.caveats
        for stream, used in subject.engine.streams.items():
            self.checkpoints[f"{owner}{stream} tokenizer"] = used.fingerprint

    def lasting(self, utterances: Sequence[Utterance], seconds: float, purpose: str) -> list[Utterance]:
        """Those that last so long. The others are noted."""
        self.unscored |= {x.name: f"too short for {purpose}" for x in utterances if x.seconds < seconds}
        return [x for x in utterances if x.seconds >= seconds]

    def show(self, row: str, utterances: Sequence[Utterance], texts: Sequence[str] | None = None) -> None:
        """Keeps the first sample of the first few clips, for the report."""
        first: dict[str, int] = {}
        for at, utterance in enumerate(utterances):
            first.setdefault(utterance.name, at)
        for name, at in list(first.items())[:_EXAMPLE_CLIPS]:
            example = Example(name, row, texts[at] if texts else "", utterances[at].key)
            self.examples.append((example, utterances[at]))

    def result(self, table: str) -> Result:
        examples, departures = [example for example, _ in self.examples], list(dict.fromkeys(self.departures))
        fields: dict[str, Any] = vars(self) | {"examples": examples, "departures": departures}
        return Result(table, **fields)
