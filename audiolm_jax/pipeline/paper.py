"""The papers' settings, and how a run departs from them."""

from collections.abc import Iterator, Mapping
from fractions import Fraction

from audiolm_jax.data.tasks import CROP_SECONDS
from audiolm_jax.errors import UserError
from audiolm_jax.models.layout import TokenLayout
from audiolm_jax.models.soundstorm import SoundStormSpec
from audiolm_jax.models.spec import Spec
from audiolm_jax.storage.records import Stream, StreamName

STREAMS_USED: dict[StreamName, Stream] = {
    "semantic": Stream(Fraction(25), 1, 1024, ""),
    "acoustic": Stream(Fraction(50), 12, 1024, ""),
}
RATES: dict[str, dict[StreamName, Stream]] = {
    "paper": STREAMS_USED,
    "paper_piano": {**STREAMS_USED, "acoustic": Stream(Fraction(50), 3, 16384, "")},
}


def _rates(stream: Stream) -> str:
    return f"{float(stream.frame_rate):g} Hz x {stream.levels} x {stream.size}"


def _differences(settings: Mapping[str, tuple[object, object]]) -> Iterator[str]:
    return (f"{name} {ours}, not {theirs}" for name, (ours, theirs) in settings.items() if ours != theirs)


def _other_rates(tokens: TokenLayout, wanted: Mapping[StreamName, Stream]) -> list[str]:
    rates = {f"{name} tokens of": (_rates(x), _rates(wanted[name])) for name, x in tokens.streams.items()}
    return list(_differences(rates))


def require_rates(tokens: TokenLayout, wanted: Mapping[StreamName, Stream]) -> None:
    if other := _other_rates(tokens, wanted):
        raise UserError(
            f"The recipe is for the paper's token rates, and the records have {'; '.join(other)}. To train "
            "on them anyway, add --gin.TOKEN_RATES=any."
        )


def _own_settings(
    spec: Spec, batch_size: int, steps: int, coarse_levels: int
) -> dict[str, tuple[object, object]]:
    if isinstance(spec, SoundStormSpec):
        return {
            "conditioned on": ("semantic tokens" if spec.tokens.semantic else "codes", "semantic tokens"),
            "levels": ("flat" if spec.flat else "summed", "summed"),
            "kernel": (spec.kernel, 5),
            "passes": (spec.schedule(spec.passes), spec.schedule((16,))),
        }
    acoustic_only = spec.tokens.acoustic and not spec.tokens.source
    return {
        "layout": (spec.tokens.layout, "paper"),
        "conditioned on": ("nothing" if acoustic_only else "tokens", "tokens"),
        "coarse levels": (spec.tokens.coarse_levels or coarse_levels, coarse_levels),
        "crops a row": ("as many as fit" if spec.tokens.is_packed else 1, 1),
        "dropout": (spec.network.dropout_rate, 0.1),
        "token dropout": (getattr(spec, "token_dropout", 0), 0),
        "batch": (batch_size, 256),
        "steps": (steps, 1_000_000),
    }


def departures(spec: Spec, batch_size: int, steps: int) -> list[str]:
    """In what the stage's paper states. Neither names an optimizer, and their tokenizers are not public."""
    tokens, network = spec.tokens, spec.network
    settings: dict[str, tuple[object, object]] = {
        "crops of": (f"{float(tokens.frames / tokens.frame_rate):g} s", f"{CROP_SECONDS[tokens.stage]:g} s"),
        "layers": (network.layers, 12),
        "width": (network.width, 1024),
        "heads": (network.heads, 16),
        "feed-forward width": (network.mlp_width, 4096),
    }
    is_piano = tokens.acoustic and not _other_rates(tokens, RATES["paper_piano"])
    rates = [] if is_piano else _other_rates(tokens, STREAMS_USED)
    own = _own_settings(spec, batch_size, steps, coarse_levels=3 if is_piano else 4)
    of_codec = ["the codec's first level as semantic tokens"] * bool(
        tokens.semantic and tokens.semantic.of_codec
    )
    return ["other tokenizer weights", *of_codec, *rates, *_differences(settings | own)]
