"""Does the demo speak? Transcribes what a finished run on the built-in corpus generates.

python -m benchmarks.demo runs/demo
"""

import argparse
import functools
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import soxr
import torch
import transformers

import audiolm_jax
from audiolm_jax.audio import Clip, read_clip
from audiolm_jax.data.grammar import Grammar
from audiolm_jax.storage.records import Records, Split
from benchmarks.voices import Voices

RECOGNISER, _RATE = "facebook/wav2vec2-base-960h", 16000
_PROMPT_SECONDS = 2
_EXAMPLES = 8  # training clips of each voice, to recognise it by


class Recogniser:
    def __init__(self) -> None:
        self._processor = transformers.AutoProcessor.from_pretrained(RECOGNISER)
        self._model = transformers.AutoModelForCTC.from_pretrained(RECOGNISER).eval()

    def __call__(self, clip: Clip) -> str:
        wave = soxr.resample(clip.wave, clip.sample_rate, _RATE)
        with torch.no_grad():
            logits = self._model(**self._processor(wave, sampling_rate=_RATE, return_tensors="pt")).logits
        return self._processor.decode(logits[0].argmax(-1)).lower()


class HeldOut:
    """A run's held-out clips, and what its bundle makes of them with each seed."""

    def __init__(self, run: Path, seeds: int, transcribe: Recogniser) -> None:
        self._run, self._seeds, self._transcribe = run, range(seeds), transcribe
        self._records, self._codec = Records(run / "records"), audiolm_jax.load_codec(run / "bundle/codec")
        self._model, segments = audiolm_jax.load(run / "bundle"), self._records.segments("validation")
        self._texts = [re.sub(r"[^a-z ]", "", str(segment.transcript).lower()) for segment in segments]
        self._originals = [read_clip(run / "corpus" / segment.source) for segment in segments]
        self._rendered = self._through_codec("validation", range(len(segments)))
        self._names, names = self._voice_names("validation"), np.array(self._voice_names("train"))
        examples = {name: np.flatnonzero(names == name)[:_EXAMPLES] for name in set(names)}
        self._voices = Voices({name: self._through_codec("train", at) for name, at in examples.items()})

    def _voice_names(self, split: Split) -> list[str]:
        return [Path(segment.source).parts[0] for segment in self._records.segments(split)]

    def _through_codec(self, split: Split, segments: Iterable[int]) -> list[Clip]:
        waves = (self._codec.decode(self._records.tokens("acoustic", split, at)) for at in segments)
        return [Clip(wave, self._codec.sample_rate) for wave in waves]

    def _generated(self, *prompts: Sequence[Clip], **options: Any) -> list[Clip]:
        """Without the prompts."""
        clips = [x for seed in self._seeds for x in self._model.generate(*prompts, seed=seed, **options)]
        return [Clip(x.wave[len(prompts) * _PROMPT_SECONDS * x.sample_rate :], x.sample_rate) for x in clips]

    def _wer(self, clips: Sequence[Clip]) -> float:
        texts = self._texts * (len(clips) // len(self._texts))
        return round(100 * jiwer.wer(texts, list(map(self._transcribe, clips))), 1)

    def _kept(self, clips: Sequence[Clip]) -> str:
        right = sum(self._voices.nearest(x) == name for x, name in zip(clips, itertools.cycle(self._names)))
        return f"{right} of {len(clips)}"

    def references(self) -> dict[str, object]:
        return {
            "original_wer": self._wer(self._originals),
            "codec_wer": self._wer(self._rendered),
            "codec_voice_kept": self._kept(self._rendered),
        }

    def scores(self, **options: Any) -> dict[str, object]:
        """The error rate from each clip's semantic tokens, and the voice after its start as a prompt."""
        prompted = functools.partial(
            self._generated, self._originals, prompt_seconds=_PROMPT_SECONDS, **options
        )
        voiced = list(zip(self._originals, self._names, strict=True))
        others = [
            next(x for x, other in voiced[at:] + voiced if other != name)
            for at, name in enumerate(self._names)
        ]
        return {
            "wer": self._wer(self._generated(semantic_from=self._originals, **options)),
            "voice_kept": self._kept(prompted()),
            "voice_kept_on_another_voice_s_tokens": self._kept(prompted(semantic_from=others)),
        }


def unconditional_words(run: Path, transcribe: Recogniser) -> dict[str, object]:
    """In the 30 s of samples that the run wrote."""
    texts = [transcribe(read_clip(path)) for path in sorted((run / "samples").glob("unconditional_*.wav"))]
    words, known = " ".join(texts).split(), Grammar().words
    share = round(100 * sum(word in known for word in words) / max(len(words), 1), 1)
    return {"words": len(words), "distinct": len(set(words)), "percent_in_grammar": share, "texts": texts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="samples of each held-out clip")
    parser.add_argument("--passes", type=int, nargs="+", default=[], help="score SoundStorm with each")
    flags, transcribe = parser.parse_args(), Recogniser()
    held_out = HeldOut(flags.run, flags.seeds, transcribe)
    generated = {f"{n} passes": held_out.scores(passes=n) for n in flags.passes} or held_out.scores()
    unconditional = unconditional_words(flags.run, transcribe)
    print(
        json.dumps(held_out.references() | {"generated": generated, "unconditional": unconditional}, indent=1)
    )


if __name__ == "__main__":
    main()
