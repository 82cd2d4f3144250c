"""Does the demo speak? Transcribes what a finished run on the built-in corpus generates.

python -m benchmarks.demo runs/demo
"""

import argparse
import json
import re
from pathlib import Path

import jiwer
import soxr
import torch
import transformers

import audiolm_jax
from audiolm_jax.audio import Clip, read_clip
from audiolm_jax.data.grammar import Grammar
from audiolm_jax.storage.records import Records

RECOGNISER, _RATE = "facebook/wav2vec2-base-960h", 16000


class Recogniser:
    def __init__(self) -> None:
        self._processor = transformers.AutoProcessor.from_pretrained(RECOGNISER)
        self._model = transformers.AutoModelForCTC.from_pretrained(RECOGNISER).eval()

    def __call__(self, clip: Clip) -> str:
        wave = soxr.resample(clip.wave, clip.sample_rate, _RATE)
        with torch.no_grad():
            logits = self._model(**self._processor(wave, sampling_rate=_RATE, return_tensors="pt")).logits
        return self._processor.decode(logits[0].argmax(-1)).lower()


def word_error_rates(run: Path, transcribe: Recogniser, seeds: int) -> dict[str, float]:
    """In percent, on the held-out clips: as spoken, through the codec, and from their semantic tokens."""
    records, codec = Records(run / "records"), audiolm_jax.load_codec(run / "bundle/codec")
    segments, model = records.segments("validation"), audiolm_jax.load(run / "bundle")
    texts = [re.sub(r"[^a-z ]", "", str(segment.transcript).lower()) for segment in segments]
    originals = [read_clip(run / "corpus" / segment.source) for segment in segments]
    waves = (codec.decode(records.tokens("acoustic", "validation", at)) for at in range(len(segments)))
    clips = {
        "original": originals,
        "codec": [Clip(wave, codec.sample_rate) for wave in waves],
        "generated": [
            clip for seed in range(seeds) for clip in model.generate(semantic_from=originals, seed=seed)
        ],
    }
    return {
        name: round(100 * jiwer.wer(texts * (len(heard) // len(texts)), list(map(transcribe, heard))), 1)
        for name, heard in clips.items()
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
    flags, transcribe = parser.parse_args(), Recogniser()
    wer = word_error_rates(flags.run, transcribe, flags.seeds)
    print(json.dumps({"wer": wer, "unconditional": unconditional_words(flags.run, transcribe)}, indent=1))


if __name__ == "__main__":
    main()
