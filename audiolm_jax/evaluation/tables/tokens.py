"""AudioLM's Table I: what each kind of token keeps of the phones, and of the sound."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from audiolm_jax import extras
from audiolm_jax.data import corpus, spoken_sets
from audiolm_jax.data.abx_items import read_items
from audiolm_jax.errors import UserError
from audiolm_jax.evaluation import abx, sweep, visqol
from audiolm_jax.evaluation.phones import PhoneTest, Representation
from audiolm_jax.evaluation.sheet import Sheet
from audiolm_jax.evaluation.sources import DataSettings, built_in, open_source
from audiolm_jax.evaluation.subject import Subject
from audiolm_jax.evaluation.utterances import Rule, Utterance, by_key
from audiolm_jax.generation.parts import tokenizers_of
from audiolm_jax.paths import Location
from audiolm_jax.storage.documents import TypedLocation
from audiolm_jax.storage.pretrained import Pretrained
from audiolm_jax.storage.results import Cell, Score
from audiolm_jax.tokenizers.semantic_decoder import SemanticCodec

_RULE = Rule(2, 10)  # ViSQOL is meant for a few seconds of speech


@dataclasses.dataclass(frozen=True)
class Settings(DataSettings):
    items: TypedLocation | None = None
    decoder: TypedLocation | None = None
    layers: tuple[NonNegativeInt, ...] = ()
    clusters: tuple[PositiveInt, ...] = ()
    encoder: str | None = None
    fit_audio: TypedLocation | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.items and not self.audio:
            raise UserError("--items needs --audio, the corpus whose files it names.")
        if (self.encoder or self.fit_audio) and not (self.layers or self.clusters):
            raise UserError("--encoder and --fit-audio are for a sweep. Add --layers or --clusters.")


def _semantic(
    subject: Subject, settings: Settings, test: PhoneTest, out: Location, sheet: Sheet
) -> Iterator[tuple[str, str, Representation]]:
    stream, tokenizer = subject.engine.streams["semantic"], subject.engine.parts.semantic_tokenizer
    layer, clusters = tokenizer.manifest.layer, tokenizer.clusters
    tokens = subject.tokens("semantic", test.files, stream.frame_rate)
    own = Representation(stream.fingerprint, stream.frame_rate, tokens, tokenizer.kmeans.centroids[None])
    yield "semantic", f"Semantic, layer {layer}, {clusters} clusters", own
    if settings.layers or settings.clusters:
        root = settings.fit_audio or settings.audio or built_in(spoken_sets.SPEECH, out)
        fit = corpus.scan(root, () if settings.fit_audio else settings.subset, out)
        sheet.protocol += f" The sweep's k-means are fitted on {root.name}."
        for swept in settings.layers or [layer]:
            counts = settings.clusters or [clusters]
            found = sweep.at_layer(tokenizer, settings.encoder, swept, counts, fit, test.files, subject.work)
            for count, each in zip(counts, found, strict=True):
                yield f"layer_{swept}_clusters_{count}", f"Sweep, layer {swept}, {count} clusters", each


def _decoded_rows(
    subject: Subject, codec: SemanticCodec, test: PhoneTest, clips: Sequence[Utterance], sheet: Sheet
) -> None:
    """The sound of the semantic tokens, and a row for those tokens with all the residual levels."""

    def compute(batch: Sequence[Utterance]) -> Iterable[Any]:
        return (x.tolist() for x in codec.encode_batch([each.read().at(codec.sample_rate) for each in batch]))

    done = subject.work.each("residual tokens", codec.fingerprint, by_key([*clips, *test.files]), compute)

    def codes(utterance: Utterance) -> np.ndarray:
        return np.array(done[utterance.key], np.int32)

    def sound(levels: int) -> Cell:
        return visqol.score(clips, subject.decoded_by(codec, clips, codes, levels), subject.work, sheet)

    sheet.checkpoints["semantic decoder"] = f"weights {codec.fingerprint}"
    sheet.rows["semantic"].cells["visqol"] = sound(1)
    if codec.levels > 1:
        sheet.departures.append(
            "residual k-means is our method: the paper does not say how it reaches 6000 bps"
        )
        with sheet.row(
            "semantic_residual", f"Semantic, with residual k-means to {codec.levels} levels"
        ) as cells:
            cells["bit_rate"] = Score(codec.frame_rate * codec.levels * math.log2(codec.codebook_size))
            cells["visqol"], vectors = sound(codec.levels), codec.output_vectors(codec.levels)
            cells |= test.scores(
                Representation(codec.fingerprint, codec.exact_frame_rate, codes, vectors), sheet
            )


def fill(subject: Subject, settings: Settings, out: Location) -> Sheet:
    extras.require("eval", "ViSQOL", "visqol")
    engine, work = subject.engine, subject.work
    clustered = "semantic" in tokenizers_of(engine.parts.specs)
    if (settings.layers or settings.clusters or settings.decoder) and not clustered:
        raise UserError("The bundle has no semantic tokenizer to sweep or to decode.")
    decoder = settings.decoder and SemanticCodec(
        Pretrained(settings.decoder), engine.parts.semantic_tokenizer
    )
    source = open_source(settings, out, ["dev-clean"])
    if settings.items:
        test = PhoneTest(read_items(settings.items), source.recordings, work)
        phones, name = f"{settings.items.name} over {source.name}", "ABX"
    else:
        root = built_in(spoken_sets.ABX, out)
        test = PhoneTest(read_items(root / spoken_sets.ITEMS), corpus.listed(root), work)
        phones, name = spoken_sets.ABX, "Built-in ABX"
    chosen = source.choose(_RULE)
    clips = chosen.utterances
    sheet = Sheet(
        "Phones and sound in each kind of token",
        {
            "bit_rate": "Bit/s",
            "abx_within": f"{name} within %",
            "abx_across": f"{name} across %",
            "visqol": "ViSQOL",
        },
        "ABX replaces each frame by its centroid or by the quantizer's output, and takes up to "
        f"{abx.MOST_ITEMS} items a group and {abx.MOST_OTHER_SPEAKERS} other speakers, as Libri-Light does. "
        f"ViSQOL is in speech mode at 16 kHz with the lattice model, on each clip's first {_RULE.longest} s.",
        f"ABX: {phones}. ViSQOL: {chosen.summary}",
        ["other tokenizer weights"],
        chosen.unscored,
    )
    sheet.compare(source.against_paper | {"ABX items": (phones, "dev-clean.item over dev-clean")})
    if not settings.items:
        sheet.departures.append("the built-in items are whole words that differ in a vowel")
    sheet.credit(subject, [])

    if clustered:
        for key, label, each in _semantic(subject, settings, test, out, sheet):
            with sheet.row(key, label) as cells:
                assert each.vectors is not None
                cells["bit_rate"] = Score(float(each.rate) * math.log2(each.vectors.shape[1]))
                cells |= test.scores(each, sheet)
                cells["visqol"] = "This takes a decoder that was trained on these tokens: see --decoder"
    if decoder:
        _decoded_rows(subject, decoder, test, clips, sheet)
    if stream := engine.streams.get("acoustic"):
        codec, tokens = engine.parts.codec, subject.tokens("acoustic", test.files)
        sheet.departures += codec.caveats
        for levels in range(1, engine.most_levels + 1):
            with sheet.row(f"codec_{levels}", f"Codec, {levels} of its levels") as cells:
                cells["bit_rate"] = Score(float(stream.frame_rate) * levels * math.log2(stream.size))
                cells["visqol"] = visqol.score(clips, subject.through_codec(clips, levels), work, sheet)
                key = f"{stream.fingerprint} {levels} {engine.grid_rate}"
                cells |= test.scores(
                    Representation(key, stream.frame_rate, tokens, codec.output_vectors(levels)), sheet
                )
    return sheet
