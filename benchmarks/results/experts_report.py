"""The tables of mixtures of experts."""

from benchmarks.results.markdown import Results, machine, markdown

_LABELS = {
    "floor": "The six matmuls alone",
    "fusedjax": "fusedjax",
    "float8": "fusedjax in float8",
    "skewed": "With half of the choices on four experts",
    "PyTorch": "`torch._grouped_mm`",
}


def tables(results: Results) -> str:
    """Returns both passes, the forward pass of a few tokens, and a whole step."""

    def cell(timed: Results, name: str) -> str:
        text = f"{timed[name]['ms']:.2f} ms"
        ratio = timed[name]["ms"] / timed["floor"]["ms"]
        return text if name == "floor" else f"{text}; {ratio:.2f}x; {timed[name]['gib']:.2f} GiB"

    shapes = results["timed"]
    names = [name for name in _LABELS if all(name in each for each in shapes.values())]
    both = [[_LABELS[name], *(cell(x, name) for x in shapes.values())] for name in names]
    rates = {name: each["bytes"] / each["ms"] for name, each in results["few"].items()}
    few = [
        [name, f"{1000 * each['ms']:.0f} µs", f"{rates[name] / rates['copy']:.0%}"]
        for name, each in results["few"].items()
        if name != "copy"
    ]
    ours, peer = (results["step"][name]["ms"] for name in ("fusedjax", "transformers"))
    return "\n\n".join([
        machine(results),
        "Each cell gives the time in kernels, its ratio to the matmuls alone, and the memory.",
        markdown(("Experts and their width", *shapes), both),
        markdown(("Tokens", "Forward pass", "The chosen experts' bytes, against a copy"), few),
        f"A fine-tuning step of 8 layers of Qwen3-30B-A3B takes {ours:.0f} ms, and {peer:.0f} ms "
        "in transformers with its grouped matmul and Liger.",
    ])  # fmt: skip


def headline(results: Results) -> tuple[str, str, str]:
    """Returns the README's row."""
    ours, peer = (results["step"][name]["ms"] for name in ("fusedjax", "transformers"))
    text = f"{peer / ours:.1f} times as fast as transformers with its grouped matmul and Liger"
    return "A step of 8 layers of Qwen3-30B-A3B's experts", text, results["device"]
