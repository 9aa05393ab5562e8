"""The steps' tables and plot."""

import pathlib

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.results.markdown import Results, machine, markdown, save_plot

_LABELS = {"fusedjax": "fusedjax", "stock": "Stock Flax", "transformers": "transformers and Liger"}
_SWEEPS = {"tokens": "Tokens a step", "vocab": "Vocabulary"}
_FIGURES = {"ms": "Step time, ms", "gib": "Memory beyond weights and AdamW, GiB"}


def steps_table(results: Results) -> str:
    """Returns each step beside its peers."""
    legend = (
        "Each cell gives the time and the memory of one step. For the other libraries, the last "
        "figure says how many times as fast fusedjax is. SFT is supervised fine-tuning. The "
        "parameters are bfloat16, which is not the default, and the GRPO steps do no sampling."
    )
    return "\n\n".join([machine(results), legend, _table(results, *_LABELS)])


def families_table(results: Results) -> str:
    """Returns the steps of models that stock Flax does not have."""
    return f"{machine(results)}\n\n{_table(results, 'fusedjax', 'transformers')}"


def scaling_text(results: Results) -> str:
    """Returns the plot, and the most tokens that fit."""
    ours, stock = (results["most_tokens"][name] for name in ("fusedjax", "stock"))
    return "\n\n".join([
        machine(results),
        "![Time and memory against tokens and vocabulary](scaling.svg)",
        f"A line ends where its step no longer fits in memory. The largest step that fits has "
        f"{ours:,} tokens, which is {ours / stock:.1f} times stock Flax's {stock:,}.",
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


def _table(results: Results, *libraries: str) -> str:
    rows = [
        [name, *(_cell(timed, each) for each in libraries)]
        for name, timed in results["timed"].items()
    ]
    return markdown(["", *(_LABELS[each] for each in libraries)], rows)


def _cell(timed: Results, library: str) -> str:
    if library not in timed:
        return "Not measured"
    if timed[library] is None:
        return "Does not fit"
    cell = "{ms:.0f} ms, {gib:.1f} GiB".format(**timed[library])
    if library == "fusedjax" or timed["fusedjax"] is None:
        return cell
    return f"{cell}; {timed[library]['ms'] / timed['fusedjax']['ms']:.2f}x"
