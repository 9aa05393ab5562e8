"""The layers' tables, with each target beside its figure."""

from benchmarks.markdown import MISSED, Results, against, machine, markdown

_THROUGH_XLA = ("xla", "stock", "stock, checkpointed")
_LEAST_BANDWIDTH = 0.85
# The most time that the default may take, as a share of XLA's best and of Liger's.
_NEVER_SLOWER, _LARGE_GROUP_NORM = (1.03, 1.03), (1 / 1.5, 1 / 4)
_STEP_LABELS = {
    "default": "fusedjax",
    "triton": '`implementation="triton"`',
    "xla": '`implementation="xla"`',
    "stock": "Stock",
    "stock, checkpointed": "Stock, each layer under `jax.checkpoint`",
}


def tables(results: Results) -> str:
    """Returns the layers alone, and then within networks."""
    cases, steps = results["cases"], results["steps"]
    large = [case for case in cases if case["size"] == "large"]
    best = max(_bandwidth(case, name) for case in large for name in case["timed"])
    header = ["", "Shape", "Triton", "Our XLA", "Stock", "Stock, checkpointed", "Liger"]
    header += ["Of XLA's best (target)", "Of Liger (target)", "Bandwidth"]
    step_rows = [
        [label, *(_step_cell(timed[name]) for timed in steps.values())]
        for name, label in _STEP_LABELS.items()
    ]
    return "\n\n".join([
        machine(results),
        "Microseconds in kernels. The default is in bold, and the last three columns are about it. "
        f"Bandwidth is a share of the best in this run, {best:.2f} TB/s, and its target is "
        f"{_LEAST_BANDWIDTH:.0%}. GroupNorm reads its inputs twice, and has no such target.",
        markdown(header, (_row(case, cases, best) for case in cases)),
        "### Within a network",
        "Milliseconds in all kernels, then in those that are no matmul, attention or convolution.",
        markdown(["", *steps], step_rows),
    ])  # fmt: skip


def _row(case: Results, cases: list[Results], best_bandwidth: float) -> list[str]:
    times = {name: 1000 * figures["ms"] for name, figures in case["timed"].items()}
    if case["name"].endswith("channels last"):
        # Liger has only the other layout.
        twin = (case["name"].replace("last", "first"), case["size"])
        (other,) = (each for each in cases if (each["name"], each["size"]) == twin)
        times["Liger"] = 1000 * other["timed"]["Liger"]["ms"]
    is_large, is_group_norm = case["size"] == "large", case["name"].startswith("group_norm")
    of_xla, of_liger = _LARGE_GROUP_NORM if is_large and is_group_norm else _NEVER_SLOWER
    default, cells = times[case["default"]], {name: f"{each:.1f}" for name, each in times.items()}
    cells[case["default"]] = f"**{default:.1f}**"
    share = _bandwidth(case, case["default"]) / best_bandwidth
    is_short = share < _LEAST_BANDWIDTH and not is_group_norm
    return [
        case["name"],
        " x ".join(f"{size:,}" for size in case["shape"]),
        *(cells.get(name, "") for name in ("triton", *_THROUGH_XLA, "Liger")),
        against(default / min(times[name] for name in _THROUGH_XLA), of_xla),
        against(default / times["Liger"], of_liger) if "Liger" in times else "",
        f"{share:.0%}{MISSED if is_short else ''}" if is_large else "",
    ]


def _bandwidth(case: Results, name: str) -> float:
    return case["bytes"] / case["timed"][name]["ms"] / 1e9


def _step_cell(figures: Results) -> str:
    return "{ms:.2f}, {other_ms:.2f}; {gib:.2f} GiB".format(**figures)
