"""The models, batches and timing that every library shares. This imports none of them."""

import math
import pathlib
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

LEARNING_RATE, KL_WEIGHT = 1e-5, 0.04
RANK = 16  # Of every adapter
DOCUMENTS = 8  # In a packed row
_LEAST_STEPS, _LEAST_SECONDS = 3, 1.5

# The sizes of Llama 3.2 1B, of Llama 3.1 8B, of Qwen3-1.7B, of 8 layers of Qwen3-30B-A3B, of the
# text model of Qwen3.5-0.8B, of Gemma 3 1B, and of 4 layers of gpt-oss-20b
LLAMA = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA | {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
QWEN3: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
QWEN3_MOE = QWEN3 | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": 6 * (3 * ["linear_attention"] + ["full_attention"]),
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
GEMMA3 = {
    "model_type": "gemma3_text",
    "vocab_size": 262_144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "tie_word_embeddings": True,
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "tie_word_embeddings": False,
}


class Problem(NamedTuple):
    """A step to time. `task` names its loss, and `shape` is that of the tokens."""

    settings: dict[str, Any]
    task: str
    shape: tuple[int, int]
    remat: bool = False
    is_tuned: bool = True  # Whether XLA times each matmul's kernels as it compiles

    @property
    def has_experts(self) -> bool:
        return "num_experts_per_tok" in self.settings

    def checkpoint(self, folder: str, seed: int = 0) -> pathlib.Path:
        """Returns where its random weights lie. The teacher's have seed 1."""
        return pathlib.Path(
            folder, "{model_type}-{vocab_size}-".format(**self.settings) + str(seed)
        )

    def batch(self) -> "Batch":
        """Returns random tokens. The policy is the one that sampled, and the reference uniform."""
        rng, vocab = np.random.default_rng(0), self.settings["vocab_size"]
        # Not centred, or the loss would be rounding noise.
        advantages = 1 + rng.standard_normal(self.shape[0], np.float32) / 2
        reference = np.full(self.shape, -math.log(vocab), np.float32)
        tokens = rng.integers(vocab, size=self.shape, dtype=np.int32)
        is_start, index = random_starts(*self.shape, DOCUMENTS), np.arange(self.shape[1])
        positions = index - np.maximum.accumulate(is_start * index, axis=1)
        return Batch(tokens, advantages, reference, is_start.cumsum(1), positions)


class Iteration(NamedTuple):
    """Prompts to sample from: how many, the rows of each, and the tokens of each part of a row."""

    settings: dict[str, Any] = QWEN3
    prompts: int = 16
    group: int = 8
    prompt: int = 1024
    completion: int = 512
    quantize: str | None = None
    matmul_dtype: str | None = None

    def tokens(self) -> np.ndarray:
        shape = self.prompts, self.prompt
        return np.random.default_rng(0).integers(self.settings["vocab_size"], size=shape)


class FineTuning(NamedTuple):
    """A step of supervised fine-tuning. Without adapters, it trains every weight."""

    settings: dict[str, Any] = LLAMA_8B
    shape: tuple[int, int] = 4, 4096
    quantize: str | None = None
    remat: Any = True
    has_lora: bool = True


class Batch(NamedTuple):
    """What the losses read. `ref_log_probs` lines up with the next tokens."""

    tokens: Any
    advantages: Any
    ref_log_probs: Any
    # Only packed SFT reads these.
    segment_ids: Any
    positions: Any


class Outcome(NamedTuple):
    """A library's figures, and what its first step gave.

    Attributes:
        figures: `ms`, and `gib`, the memory beyond the weights and AdamW's state.
        loss: The first loss.
        gradient: AdamW's first mean for the first layer's last projection, as `[in, out]`. With
            experts, it is that of the layer's attention.
    """

    figures: dict[str, float]
    loss: float
    gradient: np.ndarray


def random_starts(batch: int, length: int, documents: int) -> np.ndarray:
    """Returns whether each token begins a document, with each row cut at random."""
    rng, is_start = np.random.default_rng(0), np.zeros((batch, length), bool)
    for row in is_start:
        row[[0, *rng.choice(np.arange(1, length), documents - 1, replace=False)]] = True
    return is_start


def grouped_tokens(
    prompts: int, group: int, prompt: int, completion: int, vocab: int
) -> np.ndarray:
    """Returns random rows, of which each `group` in turn shares a prompt and nothing more."""
    rows = prompts * group
    tokens = np.random.default_rng(0).integers(
        vocab, size=(rows, prompt + completion), dtype=np.int32
    )
    tokens[:, [0, prompt]] = np.arange(rows)[:, None]
    tokens[:, :prompt] = tokens[::group, :prompt].repeat(group, 0)
    return tokens


def milliseconds(step: Callable[[], Any]) -> float:
    """Returns the median time of steps in a row. Each must wait for its result."""
    times: list[float] = []
    while len(times) < _LEAST_STEPS or sum(times) < _LEAST_SECONDS:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
