"""Turns results into the docs' tables and plot, with each target beside its figure."""

import math
import pathlib
from collections.abc import Callable

from matplotlib.figure import Figure

from benchmarks import delta_report, layer_report
from benchmarks.markdown import MISSED, Results, against, machine, markdown, save_plot
from benchmarks.steps import report as step_report

Cell = Callable[[Results], str]

START, END = "<!-- measured: start -->", "<!-- measured: end -->"
# Each loss's floor, and the most that it may take of those.
_POST_TRAINING = {
    "GRPO": ("floor", 1.13),
    **dict.fromkeys(("GSPO", "VESPO", "DPO"), ("floor", 1.20)),
    **{f"{name}, long rows": ("floor", 1.50) for name in ("GSPO", "VESPO", "DPO")},
    **dict.fromkeys(("JSD", "JSD with a hard term"), ("distillation floor", 1.25)),
}
_UNMEASURED = "This has not been measured."
_LAYOUTS = ("", "tied ")
_LABELS = {
    "cross-entropy": "fusedjax",
    "tied cross-entropy": "fusedjax, tied",
    "XLA": "XLA, whole logits",
    "Liger": "Liger",
    "Cut Cross-Entropy": "Cut Cross-Entropy",
}


def write(results: Results, docs: pathlib.Path) -> str:
    """Rewrites the measured part of `benchmarks.md`, and the plot. Returns the tables."""
    text, page = tables(results), docs / "benchmarks.md"
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    if END not in rest:
        raise SystemExit(f"{page} must hold the lines {START} and {END}.")
    page.write_text(f"{before}{START}\n{text}\n{END}{rest.partition(END)[2]}", encoding="utf-8")
    _plot(results, docs / "head.svg")
    if "scaling" in results:
        step_report.plot_scaling(results["scaling"], docs / "scaling.svg")
    return text


def tables(results: Results) -> str:
    """Returns all the figures as Markdown."""
    shapes, logits = results["shapes"], results["logits"]
    peers: dict[str, Cell] = {label: _time_and_memory(name) for name, label in _LABELS.items()}
    return "\n\n".join([
        machine(results),
        "## Linear cross-entropy",
        _table(shapes, {"Floor": lambda shape: f"{shape['timed']['floor']['ms']:.1f} ms", **peers}),
        "![Time and memory of each library at the three shapes](head.svg)",
        "## Targets",
        "Each cell gives an `[H, V]` kernel, then a tied table.",
        _table(shapes, _TARGETS),
        "## Accuracy",
        "The distance from float32 of the hidden states' gradient, then the kernel's.",
        _table(shapes, {
            f"{label}, {logit_kind}": _errors(run, name)
            for run, logit_kind in (("trained", "spread 3"), ("timed", "initial"))
            for name, label in _LABELS.items()
            if not name.startswith("tied")
        }),
        "## Other settings",
        _table([results["settings"]], {
            name: _floors_and_memory(name)
            for name in results["settings"]["timed"]
            if name != "floor"
        }),
        "## Cross-entropy from logits",
        "The target is to be 1.3x as fast as Optax under `jax.checkpoint`.",
        _table([logits], {name: _beside_ours(name) for name in logits["timed"]}),
        "## Small and odd shapes",
        small_table(results["small"]) if "small" in results else _UNMEASURED,
        "## Post-training losses",
        post_training_table(results["post_training"]),
        "## Layers",
        layer_report.tables(results["layers"]),
        "## The gated delta rule",
        delta_report.tables(results["delta"]),
        "## Attention",
        attention_table(results["attention"]) if "attention" in results else _UNMEASURED,
        "## Whole training steps",
        step_report.steps_table(results["steps"]),
        "### Against tokens and vocabulary",
        step_report.scaling_text(results["scaling"]) if "scaling" in results else _UNMEASURED,
        "## On a mesh of one device",
        mesh_table(results["mesh"]),
    ])  # fmt: skip


def attention_table(results: Results) -> str:
    """Returns the kernels beside the fallback and cuDNN."""
    labels = {"triton": "Our kernels", "xla": "Blockwise", "cuDNN": "cuDNN"}
    rows = [
        [
            name,
            *("{ms:.2f} ms, {gib:.2f} GiB, {error:.1e}".format(**timed[each]) for each in labels),
        ]
        for name, timed in results["timed"].items()
    ]
    legend = "Time in kernels, memory and error. For packed rows, cuDNN is given a mask."
    return "\n\n".join([machine(results), legend, markdown(["Queries", *labels.values()], rows)])


def small_table(results: Results) -> str:
    """Returns each time, and each default's over that of XLA's best."""
    rows = []
    for shape, timed in results["timed"].items():
        times = {name: each["ms"] for name, each in timed.items()}
        ours = {name: ms for name, ms in times.items() if name.startswith("linear_")}
        best = min(times[name] for name in times.keys() - ours)
        shares = {name: f"; {against(ms / best, 1.05)}" for name, ms in ours.items()}
        rows.append([shape, *(f"{ms:.2f} ms{shares.get(name, '')}" for name, ms in times.items())])
    header = ["", *(f"`{name}`" if name in ours else name for name in times)]
    legend = "The defaults' times are followed by their share of XLA's best, and its target."
    return "\n\n".join([machine(results), legend, markdown(header, rows)])


def mesh_table(results: Results) -> str:
    """Returns each sharded call's time over that of the plain one."""
    rows = [
        (loss, name, f"{each['ms']:.1f} ms", against(each["ms"] / timed["No mesh"]["ms"], 1.03))
        for loss, timed in results["timed"].items()
        for name, each in timed.items()
    ]
    header = (results["name"], "Mesh and split", "Time", "Over no mesh")
    return f"{machine(results)}\n\n{markdown(header, rows)}"


def post_training_table(results: Results) -> str:
    """Returns each loss beside its targets and Liger."""
    timed, rows = results["timed"], []
    most_gib = {name: timed[f"Liger {name}"]["gib"] for name in ("DPO", "JSD")}
    most_gib["GRPO"] = _accumulator_gib(results) + 1.1
    for name, (floor, most) in _POST_TRAINING.items():
        ours, peer = timed[name], timed.get(f"Liger {name}")
        rows.append([
            name,
            f"{ours['ms']:.1f} ms",
            against(ours["ms"] / timed[floor]["ms"], most),
            against(ours["gib"], most_gib.get(name)),
            "{hidden_error:.2e}, {kernel_error:.2e}".format(**ours),
            "{ms:.1f} ms, {gib:.2f} GiB".format(**peer) if peer else "",
        ])  # fmt: skip
    header = ["", "Time", "Floors (target)", "GiB (target)", "Gradient errors", "Liger"]
    return f"{machine(results)}\n\n{markdown(header, rows)}"


def _table(shapes: list[Results], rows: dict[str, Cell]) -> str:
    header = ["", *(shape["name"] for shape in shapes)]
    return markdown(header, ([label, *map(cell, shapes)] for label, cell in rows.items()))


def _time_and_memory(name: str) -> Cell:
    return lambda shape: "{ms:.1f} ms, {gib:.2f} GiB".format(**shape["timed"][name])


def _floors_and_memory(name: str) -> Cell:
    def cell(shape: Results) -> str:
        figures = shape["timed"][name]
        return f"{_floors(figures, shape):.2f} floors, {figures['gib']:.2f} GiB"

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


def _target(
    name: str,
    figure: Callable[[Results, Results], float],
    limit: Callable[[Results], float] | float,
) -> Cell:
    def cell(shape: Results) -> str:
        values = [figure(shape["timed"][layout + name], shape) for layout in _LAYOUTS]
        is_met = max(values) <= (limit(shape) if callable(limit) else limit)
        return ", ".join(f"{value:.2f}" for value in values) + ("" if is_met else MISSED)

    return cell


def _floors(figures: Results, shape: Results) -> float:
    return figures["ms"] / shape["timed"]["floor"]["ms"]


def _accumulator_gib(shape: Results) -> float:
    return 4 * shape["features"] * shape["vocab"] / 2**30


def _beyond_accumulator(figures: Results, shape: Results) -> float:
    return figures["gib"] - _accumulator_gib(shape)


def _growth(figures: Results, shape: Results) -> float:
    added_elements = 9 * shape["tokens"] * shape["features"]
    return (figures["gib_at_10x"] - figures["gib"]) * 2**30 / added_elements


def _longer_first_call(figures: Results, shape: Results) -> float:
    return figures["first_call_s"] - shape["timed"]["floor"]["first_call_s"]


_TARGETS = {
    "`linear_cross_entropy`, in floors: at most 1.10 (1.15 at H=1024)": _target(
        "cross-entropy", _floors, lambda shape: 1.15 if shape["features"] == 1024 else 1.10
    ),
    "Half the tokens masked: 0.60": _target("half masked", _floors, 0.60),
    "Frozen head: 0.78": _target("frozen", _floors, 0.78),
    "No gradient: 0.42": _target("no gradient", _floors, 0.42),
    "GiB beyond the float32 kernel gradient: 1.1": _target(
        "cross-entropy", _beyond_accumulator, 1.1
    ),
    "At ten times the tokens, added bytes for each `[tokens, H]` element (a float32 array is 4)": (
        _target("cross-entropy", _growth, math.inf)
    ),
    "First call, seconds beyond the floor's: 15": _target("cross-entropy", _longer_first_call, 15),
    "`linear_log_probs` with entropy, in floors: 1.50": _target("log-probs", _floors, 1.50),
    "Its GiB: 0.75": _target("log-probs", lambda figures, _: figures["gib"], 0.75),
}


def _plot(results: Results, path: pathlib.Path) -> None:
    names = [name for name in _LABELS if not name.startswith("tied")]
    shapes = results["shapes"]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    titles = {"ms": "Forward and backward, ms", "gib": "Memory beyond inputs and gradients, GiB"}
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        for place, name in enumerate(names):
            positions = [row + 0.2 * (place - 1.5) for row in range(len(shapes))]
            values = [shape["timed"][name][key] for shape in shapes]
            bars = panel.barh(positions, values, 0.19, label=_LABELS[name])
            panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        panel.set_title(title, fontsize=10)
        panel.margins(x=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    floors = [shape["timed"]["floor"]["ms"] for shape in shapes]
    rows = range(len(shapes))
    lows, highs = [row - 0.42 for row in rows], [row + 0.42 for row in rows]
    panels[0].vlines(floors, lows, highs, "black", ":", label="Floor")
    panels[0].set_yticks(rows, [shape["name"] for shape in shapes])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.suptitle(f"{shapes[0]['tokens']:,} tokens in bfloat16 on one {results['device']}")
    save_plot(figure, path)
