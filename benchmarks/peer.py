"""The same work in audiolm-pytorch, at its best setting: one residual stream, and its cache on."""

import sys
from typing import Any
from unittest import mock

import torch

from benchmarks import measure
from benchmarks.measure import CODES, FRAMES, LEVELS, UNITS

# It imports these for its tokenizers and trainers, which this work does not use.
_UNUSED = """
    accelerate accelerate.tracking accelerate.utils ema_pytorch encodec encodec.utils fairseq
    gateloop_transformer joblib local_attention local_attention.transformer pytorch_warmup torchaudio
    torchaudio.functional torchaudio.transforms transformers vector_quantize_pytorch wandb
    audiolm_pytorch.trainer
"""


def _model() -> Any:
    sys.modules.update({name: mock.MagicMock() for name in _UNUSED.split()})
    from audiolm_pytorch import CoarseTransformer

    return CoarseTransformer(
        codebook_size=CODES,
        num_coarse_quantizers=LEVELS,
        num_semantic_tokens=CODES,
        dim=measure.WIDTH,
        cond_dim=measure.WIDTH,
        depth=measure.LAYERS,
        heads=measure.HEADS,
        num_residual_streams=1,
        project_semantic_logits=False,
    )


def _autocast(dtype: str) -> Any:
    return torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16")


def train(dtype: str) -> float:
    model, units, codes = _model(), torch.arange(UNITS)[None], torch.randint(CODES, (1, FRAMES * LEVELS))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        with _autocast(dtype):
            _, logits = model(semantic_token_ids=units, coarse_token_ids=codes[:, :-1])
        torch.nn.functional.cross_entropy(logits[0].float(), codes[0]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return min(measure.seconds(step) for _ in range(2))


def decode(dtype: str) -> float:
    """A token's time, without the prefill."""
    model, units = _model().eval().to(getattr(torch, dtype)), torch.arange(UNITS)[None]
    codes, caches = torch.randint(CODES, (1, measure.KNOWN_FRAMES * LEVELS)), (None, None)

    def step() -> None:
        nonlocal codes, caches
        (_, logits), caches = model.forward_with_cond_scale(
            semantic_token_ids=units,
            coarse_token_ids=codes,
            kv_cache=caches[0],
            embed_cache=caches[1],
            return_kv_cache=True,
        )
        odds = torch.softmax(logits[:, -1, :CODES].float() / 0.8, -1)
        codes = torch.cat([codes, torch.multinomial(odds, 1)], -1)

    with torch.inference_mode(), _autocast(dtype):
        step()
        return min(sum(measure.seconds(step) for _ in range(12)) / 12 for _ in range(2))


if __name__ == "__main__":
    measure.serve({"train": train, "decode": decode})
