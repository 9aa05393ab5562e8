"""Batches as Tunix's trainers pass them to a loss."""

import numpy as np
from tunix.rl import common, utils

from tests.integrations.tunix.models import VOCAB

PAD, EOS = 0, 2


def sft_batch(rows=4, length=11, seed=0):
    """Rows of unequal lengths, whose first three tokens are a prompt."""
    rng = np.random.default_rng(seed)
    columns = np.arange(length)
    is_real = columns < rng.integers(length // 2, length + 1, (rows, 1))
    return {
        "input_tokens": rng.integers(3, VOCAB, (rows, length), np.int32) * is_real,
        "input_mask": is_real & (columns >= 3),
        "positions": np.tile(columns.astype(np.int32), (rows, 1)),
        "attention_mask": is_real[:, None, :] & np.tri(length, dtype=bool),
    }


def rollouts(*, is_packed=False, rows=4, prompt=4, completion=7, **fields):
    """Completions whose old log-probabilities are far enough off for every clip to bite."""
    rng = np.random.default_rng(1)
    prompt_mask = np.arange(prompt) >= np.resize([0, 1, 2, 0], (rows, 1))
    mask = np.arange(completion) < completion - np.resize([0, 4, 2, 5], (rows, 1))
    near = (rng.standard_normal((2, rows, completion)) / 2 - 5.6).astype(np.float32)
    example = common.TrainExample(
        prompt_ids=rng.integers(3, VOCAB, (rows, prompt), np.int32) * prompt_mask,
        prompt_mask=prompt_mask,
        completion_ids=rng.integers(3, VOCAB, (rows, completion), np.int32) * mask,
        completion_mask=mask,
        advantages=np.resize(np.float32([-1.5, 0.7, 1.0, -0.4]), rows),
        ref_per_token_logps=near[0],
        old_per_token_logps=near[1],
    ).replace(**fields)
    if is_packed:
        ((example,),) = utils.pack_sequences(iter([[example]]), 20, rows, PAD, pack_size=2)
    return example
