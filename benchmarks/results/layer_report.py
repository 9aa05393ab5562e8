"""The layers' tables."""

from benchmarks.results.markdown import Results, machine, markdown

_THROUGH_XLA = ("xla", "stock", "stock, checkpointed")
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
    header = ["", "Shape", "Our kernels", "Our XLA", "Stock", "Stock, checkpointed", "Liger"]
    header += ["Relative to XLA's best", "Relative to Liger", "Bandwidth"]
    step_rows = [
        [label, *(_step_cell(timed[name]) for timed in steps.values())]
        for name, label in _STEP_LABELS.items()
    ]
    return "\n\n".join([
        machine(results),
        "Times are microseconds spent in kernels. The implementation that runs by default is in "
        "bold, and the last three columns describe it. A relative time below 1 means that it is "
        "the faster one. Bandwidth is given for the large shapes, as a share of the best in this "
        f"run, which was {best:.2f} TB/s. GroupNorm's is lower because it reads its inputs twice.",
        markdown(header, (_row(case, cases, best) for case in cases)),
        "### Within a network",
        "Each cell gives the milliseconds spent in all kernels, then those spent outside matmuls, "
        "attention and convolutions, and then the memory.",
        markdown(["", *steps], step_rows),
    ])  # fmt: skip


def microseconds(case: Results, cases: list[Results]) -> dict[str, float]:
    """Returns each contender's time, with the fastest of those through XLA as `"best XLA"`."""
    times = {name: 1000 * figures["ms"] for name, figures in case["timed"].items()}
    if case["name"].endswith("channels last"):
        # Liger has only the other layout.
        twin = (case["name"].replace("last", "first"), case["size"])
        (other,) = (each for each in cases if (each["name"], each["size"]) == twin)
        times["Liger"] = 1000 * other["timed"]["Liger"]["ms"]
    return times | {"best XLA": min(times[name] for name in _THROUGH_XLA)}


def _row(case: Results, cases: list[Results], best_bandwidth: float) -> list[str]:
    times = microseconds(case, cases)
    default, cells = times[case["default"]], {name: f"{each:.1f}" for name, each in times.items()}
    cells[case["default"]] = f"**{default:.1f}**"
    share = _bandwidth(case, case["default"]) / best_bandwidth
    return [
        case["name"],
        " x ".join(f"{size:,}" for size in case["shape"]),
        *(cells.get(name, "") for name in ("triton", *_THROUGH_XLA, "Liger")),
        *(
            f"{default / times[peer]:.2f}" if peer in times else ""
            for peer in ("best XLA", "Liger")
        ),
        f"{share:.0%}" if case["size"] == "large" else "",
    ]


def _bandwidth(case: Results, name: str) -> float:
    return case["bytes"] / case["timed"][name]["ms"] / 1e9


def _step_cell(figures: Results) -> str:
    return "{ms:.2f}, {other_ms:.2f}; {gib:.2f} GiB".format(**figures)
