"""The README's summary of the results. Each part names the card that it was measured on."""

from collections.abc import Iterable

from benchmarks.results import experts_report, fine_tuning_report, iteration_report, layer_report
from benchmarks.results.markdown import Results, markdown

_LOSSES = {"GRPO": "GRPO", "DPO": "DPO", "JSD": "JSD distillation"}
_NORMS = {"rms_norm": "RMSNorm", "layer_norm": "LayerNorm", "group_norm": "GroupNorm"}
_STEPS = {
    "Llama, SFT": "Llama 1B, fine-tuning",
    "Llama, packed SFT": "Llama 1B, fine-tuning on packed rows",
    "Llama, GRPO": "Llama 1B, GRPO without sampling",
    "Qwen3.5, SFT": "Qwen3.5 752M, fine-tuning",
}
_JOBS = {
    "iteration": iteration_report.headline,
    "fine_tuning": fine_tuning_report.headline,
    "experts": experts_report.headline,
}


def jobs(results: Results) -> str:
    """Returns the table of whole jobs that opens the README."""
    rows = [headline(results[part]) for part, headline in _JOBS.items() if part in results]
    return markdown(("Job", "Beside PyTorch", "Card"), rows)


def summary(results: Results) -> str:
    """Returns the other headline figures as Markdown."""
    rows = [
        *_loss_rows(results["post_training"]),
        *_norm_rows(results["layers"]),
        _delta_row(results["delta"]),
    ]
    if "prefixes" in results:
        rows.append(_prefix_row(results["prefixes"]))
    parts = [
        _cross_entropy(results),
        "![Time and memory of fusedjax and its peers](docs/head.svg)",
        markdown(("Forward and backward pass", "Result", "Card"), rows),
        "The norms' figures are for large inputs, and count only the time in kernels. XLA comes "
        "[closer on RMSNorm](docs/benchmarks.md#notes) when the formula is written another way.",
        _steps(results["steps"]),
    ]
    if "scaling" in results:
        parts.append(_most_tokens(results["scaling"]))
    return "\n\n".join(parts)


def _cross_entropy(results: Results) -> str:
    runs = [shape["timed"] for shape in results["shapes"]]

    def times(name: str, base: str, digits: int) -> str:
        return _span((run[name]["ms"] / run[base]["ms"] for run in runs), digits)

    return (
        f"On one {results['device']}, the forward and backward pass of cross-entropy over "
        f"{results['shapes'][0]['tokens']:,} tokens in bfloat16 takes "
        f"{times('cross-entropy', 'floor', 2)} times as long as its three matmuls alone. It is "
        f"{times('XLA', 'cross-entropy', 2)} times as fast as XLA with whole logits, "
        f"{times('Liger', 'cross-entropy', 1)} times as fast as Liger, and "
        f"{times('Cut Cross-Entropy', 'cross-entropy', 1)} times as fast as Cut Cross-Entropy. "
        "Masked tokens and a frozen head save their share of the time."
    )


def _loss_rows(results: Results) -> Iterable[tuple[str, str, str]]:
    timed = results["timed"]
    for name, label in _LOSSES.items():
        matmuls = timed["distillation floor" if name == "JSD" else "floor"]["ms"]
        ours, liger = timed[name]["ms"], timed[f"Liger {name}"]["ms"]
        text = (
            f"{ours / matmuls - 1:.0%} longer than its matmuls alone, "
            f"and {liger / ours:.1f} times as fast as Liger"
        )
        yield label, text, results["device"]


def _norm_rows(results: Results) -> Iterable[tuple[str, str, str]]:
    large = [case for case in results["cases"] if case["size"] == "large"]
    for name, label in _NORMS.items():
        runs = [
            (layer_report.microseconds(case, large), case["default"])
            for case in large
            if case["name"].startswith(name)
        ]
        xla, liger = (
            _span((times[peer] / times[default] for times, default in runs), 1)
            for peer in ("best XLA", "Liger")
        )
        text = f"{xla} times as fast as XLA's best, and {liger} times as fast as Liger"
        yield label, text, results["device"]


def _delta_row(results: Results) -> tuple[str, str, str]:
    ours, fla = (results["rule"]["Whole rows"][name] for name in ("triton", "FLA"))
    ours, fla = ({"ms": each["kernel_ms"], "gib": each["gib"]} for each in (ours, fla))
    text = f"In kernels, beside flash-linear-attention (FLA), it is {_beside(ours, fla, 1)}"
    return "The gated delta rule", text, results["device"]


def _prefix_row(results: Results) -> tuple[str, str, str]:
    timed = results["timed"]
    grpo, dpo = (timed[x]["unshared"]["ms"] / timed[x]["packed"]["ms"] for x in ("GRPO", "DPO"))
    text = f"{grpo:.1f} times as fast as unshared rows for GRPO, and {dpo:.1f} times for DPO"
    return "A 1.7B model with each prompt computed once", text, results["device"]


def _steps(results: Results) -> str:
    rows = []
    for name, label in _STEPS.items():
        timed = results["timed"][name]
        cells = [
            _beside(timed["fusedjax"], timed.get(peer), 2) for peer in ("stock", "transformers")
        ]
        rows.append([label, *cells])
    header = ("A step of 16,384 tokens", "Beside stock Flax", "Beside transformers with Liger")
    return "\n\n".join([
        f"The next table times whole training steps with AdamW, on one {results['device']}. These "
        "steps hold their parameters in bfloat16, which is not the default: a model holds them in "
        "float32 unless you ask. The GRPO step leaves out sampling, so it is only a part of a GRPO "
        "loop. Memory is what a step needs beyond the weights and the optimizer's state.",
        markdown(header, rows),
        "transformers ran without `flash-attn`, which matters for packed rows. For Qwen3.5 it had "
        "FLA's delta rule, but an unfused convolution and gated norm. Flax has no delta rule, so "
        "stock Flax ran our XLA implementation of it.",
    ])  # fmt: skip


def _most_tokens(results: Results) -> str:
    ours, stock = (results["most_tokens"][name] for name in ("fusedjax", "stock"))
    return (
        f"With rematerialised layers, a Llama step on one {results['device']} fits {ours:,} "
        f"tokens, which is {ours / stock:.1f} times as many as with stock Flax."
    )


def _beside(ours: Results | None, peer: Results | None, digits: int) -> str:
    if ours is None or peer is None:
        return "No comparison"
    change = ours["gib"] / peer["gib"] - 1
    memory = f"{abs(change):.0%} {'more' if change > 0 else 'less'} memory"
    return f"{peer['ms'] / ours['ms']:.{digits}f} times as fast, in {memory}"


def _span(figures: Iterable[float], digits: int) -> str:
    """Returns "1.4 to 1.6", or a single figure if the ends round to the same one."""
    ordered = sorted(figures)
    low, high = (f"{each:.{digits}f}" for each in (ordered[0], ordered[-1]))
    return low if low == high else f"{low} to {high}"
