"""The steps' tables and plot, with each target beside its figure."""

import pathlib

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.markdown import MISSED, Results, machine, markdown, save_plot

_LABELS = {"fusedjax": "fusedjax", "stock": "Stock Flax", "transformers": "transformers and Liger"}
# How many times as fast as each peer a step must be
_TARGETS = {
    "Llama, SFT": {"stock": 1.0, "transformers": 1.15},
    "Llama, GRPO": {"transformers": 1.5},
    "Qwen3.5, SFT": {"transformers": 1.5},
}
_LEAST_TOKENS_GAIN = 4
_SWEEPS = {"tokens": "Tokens a step", "vocab": "Vocabulary"}
_FIGURES = {"ms": "Step time, ms", "gib": "Memory beyond weights and AdamW, GiB"}


def steps_table(results: Results) -> str:
    """Returns each step beside its peers."""
    rows = [
        [name, *(_cell(timed, each, _TARGETS.get(name, {}).get(each)) for each in _LABELS)]
        for name, timed in results["timed"].items()
    ]
    legend = "Time and memory. For a peer, then how many times as fast fusedjax is, and any target."
    return "\n\n".join([machine(results), legend, markdown(["", *_LABELS.values()], rows)])


def scaling_text(results: Results) -> str:
    """Returns the plot, and the most tokens that fit."""
    ours, stock = (results["most_tokens"][name] for name in ("fusedjax", "stock"))
    return "\n\n".join([
        machine(results),
        "![Time and memory against tokens and vocabulary](scaling.svg)",
        f"A line ends where its step no longer fits. The most tokens that fit are {ours:,}, and "
        f"{stock:,} for stock Flax: {_at_least(ours / stock, _LEAST_TOKENS_GAIN)}.",
    ])  # fmt: skip


def plot_scaling(results: Results, path: pathlib.Path) -> None:
    """Draws time and memory against tokens and vocabulary."""
    figure = Figure(figsize=(10, 6.4), layout="constrained")
    for panels, (key, y_label) in zip(figure.subplots(2, 2), _FIGURES.items(), strict=True):
        for panel, (sweep, x_label) in zip(panels, _SWEEPS.items(), strict=True):
            sizes = [size for size, _ in results[sweep]]
            for name, label in _LABELS.items():
                points = [(size, each[name][key]) for size, each in results[sweep] if each[name]]
                style = "o-" if name == "fusedjax" else ".--"  # The times overlap.
                panel.loglog(*zip(*points, strict=True), style, label=label)
            panel.set(xlabel=x_label, ylabel=y_label)
            panel.set_xticks(sizes, [f"{size:,}" for size in sizes])
            panel.minorticks_off()
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 4, 6)))
            panel.yaxis.set_major_formatter("{x:,g}")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"Llama's SFT step with rematerialised layers, on one {results['device']}")
    save_plot(figure, path)


def _cell(timed: Results, library: str, target: float | None) -> str:
    if library not in timed:
        return "Not measured"
    if timed[library] is None:
        return "Does not fit"
    cell = "{ms:.0f} ms, {gib:.1f} GiB".format(**timed[library])
    if library == "fusedjax" or timed["fusedjax"] is None:
        return cell
    return f"{cell}; {_at_least(timed[library]['ms'] / timed['fusedjax']['ms'], target)}"


def _at_least(ratio: float, least: float | None) -> str:
    if least is None:
        return f"{ratio:.2f}x"
    return f"{ratio:.2f}x ({least:.2f})" + MISSED * (ratio < least)
