"""Turns results into the docs' tables and plots, and the README's summary."""

import pathlib
from collections.abc import Callable

from matplotlib.figure import Figure

from benchmarks.results import (
    attention_report,
    delta_report,
    experts_report,
    fine_tuning_report,
    iteration_report,
    layer_report,
    mlp_report,
    readme,
    step_report,
)
from benchmarks.results.markdown import Results, machine, markdown, save_plot

Cell = Callable[[Results], str]

# Each pair of lines encloses text that `write` replaces.
MEASURED = "<!-- measured: start -->", "<!-- measured: end -->"
JOBS = "<!-- jobs: start -->", "<!-- jobs: end -->"
# In the results, a "floor" is the time of the matmuls that a loss cannot do without.
_MATMULS = "The three matmuls alone"
_POST_TRAINING = (
    *("GRPO", "GSPO", "VESPO", "DPO"),
    *(f"{name}, long rows" for name in ("GSPO", "VESPO", "DPO")),
    *("JSD", "JSD with a hard term"),
)
_LAYOUTS = ("", "tied ")
_LABELS = {
    "cross-entropy": "fusedjax",
    "tied cross-entropy": "fusedjax, tied",
    "XLA": "XLA, whole logits",
    "Liger": "Liger",
    "Cut Cross-Entropy": "Cut Cross-Entropy",
    "QuACK": "QuACK",
}
_LIGER_CUTE = "Liger CuTe"


def write(results: Results, docs: pathlib.Path) -> str:
    """Rewrites the figures in `docs`, and in a README beside that folder. Returns the tables."""
    text = tables(results)
    _replace(docs / "benchmarks.md", *MEASURED, text)
    if (front_page := docs.resolve().parent / "README.md").exists():
        _replace(front_page, *JOBS, readme.jobs(results))
        _replace(front_page, *MEASURED, readme.summary(results))
    _plot(results, docs / "head.svg")
    if "scaling" in results:
        step_report.plot_scaling(results["scaling"], docs / "scaling.svg")
    return text


def _replace(page: pathlib.Path, start: str, end: str, text: str) -> None:
    before, _, rest = page.read_text(encoding="utf-8").partition(start)
    if end not in rest:
        raise SystemExit(f"{page} must hold the lines {start} and {end}.")
    page.write_text(f"{before}{start}\n{text}\n{end}{rest.partition(end)[2]}", encoding="utf-8")


def tables(results: Results) -> str:
    """Returns all the figures as Markdown."""
    shapes, logits = results["shapes"], results["logits"]
    labels = _measured_labels(shapes)
    peers: dict[str, Cell] = {label: _time_and_memory(name) for name, label in labels.items()}
    return "\n\n".join([
        "## Linear cross-entropy",
        machine(results),
        "Each cell gives the time and the memory of a forward and backward pass.",
        _table(shapes, {_MATMULS: lambda each: f"{each['timed']['floor']['ms']:.1f} ms", **peers}),
        "![Time and memory of each library at the three shapes](head.svg)",
        "### Masks, frozen heads and log-probabilities",
        "Each cell gives the figure for `[H, V]` weights, and then for a tied `[V, H]` table. A "
        "relative time is the call's time divided by that of the three matmuls alone.",
        _table(shapes, _VARIANTS | _log_probs_peers(shapes)),
        "### Accuracy",
        "Each cell gives the relative error of the hidden states' gradient and then that of the "
        'weights\' gradient, against float32. "Initial" weights are freshly initialised. "Spread '
        '3" weights give logits a standard deviation of 3, as those of a trained model do.',
        _table(shapes, {
            f"{label}, {logit_kind}": _errors(run, name)
            for run, logit_kind in (("trained", "spread 3"), ("timed", "initial"))
            for name, label in labels.items()
            if not name.startswith("tied")
        }),
        "### Other settings",
        "Each cell gives the time relative to the three matmuls alone, and the memory.",
        _table([results["settings"]], {
            name: _relative_time_and_memory(name)
            for name in results["settings"]["timed"]
            if name != "floor"
        }),
        "## Cross-entropy from logits",
        machine(results),
        "Here the `[tokens, vocab]` logits already exist, and fusedjax's call is `cross_entropy`. "
        "Each cell gives the time, that time relative to fusedjax's, and the memory.",
        _table([logits], {name: _beside_ours(name) for name in logits["timed"]}),
        "## Small and odd shapes",
        _if_measured(small_table, results.get("small")),
        "## Post-training losses",
        post_training_table(results["post_training"]),
        "## Layers",
        layer_report.tables(results["layers"]),
        "## A gated MLP, and float8",
        _if_measured(mlp_report.table, results.get("mlp")),
        "## The gated delta rule",
        delta_report.tables(results["delta"]),
        "## Attention",
        _if_measured(attention_report.attention_tables, results.get("attention")),
        "## Shared prefixes",
        _if_measured(attention_report.prefix_table, results.get("prefixes")),
        "## Experts",
        _if_measured(experts_report.tables, results.get("experts")),
        "## Sampling",
        _if_measured(iteration_report.tables, results.get("iteration")),
        "## A large model on one card",
        _if_measured(fine_tuning_report.table, results.get("fine_tuning")),
        "## Whole training steps",
        step_report.steps_table(results["steps"]),
        "### Gemma 3 and gpt-oss",
        _if_measured(step_report.families_table, results.get("families")),
        "### Against tokens and vocabulary",
        _if_measured(step_report.scaling_text, results.get("scaling")),
        "## On a mesh of one device",
        mesh_table(results["mesh"]),
    ])  # fmt: skip


def _is_timed(name: str, shapes: list[Results]) -> bool:
    """The peers that are written in CuTe are timed only on a Hopper card."""
    return all(name in shape["timed"] for shape in shapes)


def _measured_labels(shapes: list[Results]) -> dict[str, str]:
    return {name: label for name, label in _LABELS.items() if _is_timed(name, shapes)}


def _log_probs_peers(shapes: list[Results]) -> dict[str, Cell]:
    label = "Relative time and memory of Liger's CuTe head with entropy, for a tied table"
    return {label: _relative_time_and_memory(_LIGER_CUTE)} if _is_timed(_LIGER_CUTE, shapes) else {}


def _if_measured(describe: Callable[[Results], str], part: Results | None) -> str:
    return "This has not been measured." if part is None else describe(part)


def small_table(results: Results) -> str:
    """Returns each time, and each default's over that of XLA's best."""
    rows = []
    for shape, timed in results["timed"].items():
        times = {name: each["ms"] for name, each in timed.items()}
        ours = {name: ms for name, ms in times.items() if name.startswith("linear_")}
        best = min(times[name] for name in times.keys() - ours)
        shares = {name: f"; {ms / best:.2f}x" for name, ms in ours.items()}
        rows.append([shape, *(f"{ms:.2f} ms{shares.get(name, '')}" for name, ms in times.items())])
    header = ["", *(f"`{name}`" if name in ours else name for name in times)]
    legend = (
        "The first two columns are fusedjax's defaults. Each gives the time, and then that time "
        "relative to the fastest of the last three columns. Every shape has one row for the time "
        "spent in kernels and one for wall time."
    )
    return "\n\n".join([machine(results), legend, markdown(header, rows)])


def mesh_table(results: Results) -> str:
    """Returns each sharded call's time over that of the plain one."""
    rows = [
        (loss, name, f"{each['ms']:.1f} ms", f"{each['ms'] / timed['No mesh']['ms']:.2f}")
        for loss, timed in results["timed"].items()
        for name, each in timed.items()
    ]
    header = (results["name"], "Mesh and split", "Time", "Relative to no mesh")
    return f"{machine(results)}\n\n{markdown(header, rows)}"


def post_training_table(results: Results) -> str:
    """Returns each loss beside its matmuls and Liger."""
    timed, rows = results["timed"], []
    for name in _POST_TRAINING:
        ours, peer = timed[name], timed.get(f"Liger {name}")
        matmuls = timed["distillation floor" if name.startswith("JSD") else "floor"]
        rows.append([
            name,
            f"{ours['ms']:.1f} ms",
            f"{ours['ms'] / matmuls['ms']:.2f}",
            f"{ours['gib']:.2f} GiB",
            "{hidden_error:.2e}, {kernel_error:.2e}".format(**ours),
            "{ms:.1f} ms, {gib:.2f} GiB".format(**peer) if peer else "",
        ])  # fmt: skip
    header = ["", "Time", "Relative time", "Memory", "Gradient errors", "Liger"]
    legend = (
        "The relative time is the loss's time divided by that of the three matmuls alone, to "
        "which distillation adds the teacher's matmul. The errors are those of the hidden states' "
        "gradient and of the weights' gradient."
    )
    return "\n\n".join([machine(results), legend, markdown(header, rows)])


def _table(shapes: list[Results], rows: dict[str, Cell]) -> str:
    header = ["", *(shape["name"] for shape in shapes)]
    return markdown(header, ([label, *map(cell, shapes)] for label, cell in rows.items()))


def _time_and_memory(name: str) -> Cell:
    return lambda shape: "{ms:.1f} ms, {gib:.2f} GiB".format(**shape["timed"][name])


def _relative_time_and_memory(name: str) -> Cell:
    def cell(shape: Results) -> str:
        figures = shape["timed"][name]
        return f"{_relative_time(figures, shape):.2f}x, {figures['gib']:.2f} GiB"

    return cell


def _beside_ours(name: str) -> Cell:
    def cell(shape: Results) -> str:
        figures, ours = shape["timed"][name], shape["timed"]["fusedjax"]
        return (
            f"{figures['ms']:.2f} ms ({figures['ms'] / ours['ms']:.2f}x), {figures['gib']:.2f} GiB"
        )

    return cell


def _errors(run: str, name: str) -> Cell:
    return lambda shape: "{hidden_error:.2e}, {kernel_error:.2e}".format(**shape[run][name])


def _both_layouts(name: str, figure: Callable[[Results, Results], float]) -> Cell:
    def cell(shape: Results) -> str:
        values = [figure(shape["timed"][layout + name], shape) for layout in _LAYOUTS]
        return ", ".join(f"{value:.2f}" for value in values)

    return cell


def _relative_time(figures: Results, shape: Results) -> float:
    return figures["ms"] / shape["timed"]["floor"]["ms"]


def _beyond_accumulator(figures: Results, shape: Results) -> float:
    return figures["gib"] - 4 * shape["features"] * shape["vocab"] / 2**30


def _growth(figures: Results, shape: Results) -> float:
    added_elements = 9 * shape["tokens"] * shape["features"]
    return (figures["gib_at_10x"] - figures["gib"]) * 2**30 / added_elements


def _longer_first_call(figures: Results, shape: Results) -> float:
    return figures["first_call_s"] - shape["timed"]["floor"]["first_call_s"]


_VARIANTS = {
    "Relative time of `linear_cross_entropy`": _both_layouts("cross-entropy", _relative_time),
    "The same with half the tokens masked": _both_layouts("half masked", _relative_time),
    "The same with a frozen head": _both_layouts("frozen", _relative_time),
    "The same with no gradient": _both_layouts("no gradient", _relative_time),
    "Its GiB beyond the weights' float32 gradient": _both_layouts(
        "cross-entropy", _beyond_accumulator
    ),
    "Its added bytes for each added element of `hidden`, at ten times the tokens": _both_layouts(
        "cross-entropy", _growth
    ),
    "Seconds by which its first call is longer than that of the matmuls": _both_layouts(
        "cross-entropy", _longer_first_call
    ),
    "Relative time of `linear_log_probs` with entropy": _both_layouts("log-probs", _relative_time),
    "Its GiB": _both_layouts("log-probs", lambda figures, _: figures["gib"]),
}


def _plot(results: Results, path: pathlib.Path) -> None:
    shapes = results["shapes"]
    names = [name for name in _measured_labels(shapes) if not name.startswith("tied")]
    step, middle = 0.8 / len(names), (len(names) - 1) / 2
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    titles = {"ms": "Forward and backward, ms", "gib": "Memory beyond inputs and gradients, GiB"}
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        for place, name in enumerate(names):
            positions = [row + step * (place - middle) for row in range(len(shapes))]
            values = [shape["timed"][name][key] for shape in shapes]
            bars = panel.barh(positions, values, step - 0.01, label=_LABELS[name])
            panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        panel.set_title(title, fontsize=10)
        panel.margins(x=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    floors = [shape["timed"]["floor"]["ms"] for shape in shapes]
    rows = range(len(shapes))
    lows, highs = [row - 0.42 for row in rows], [row + 0.42 for row in rows]
    panels[0].vlines(floors, lows, highs, "black", ":", label=_MATMULS)
    panels[0].set_yticks(rows, [shape["name"] for shape in shapes])
    panels[0].invert_yaxis()
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels))
    figure.suptitle(f"{shapes[0]['tokens']:,} tokens in bfloat16 on one {results['device']}")
    save_plot(figure, path)
