"""The table of the gated MLP."""

from benchmarks.results.markdown import Results, machine, markdown


def table(results: Results) -> str:
    """Returns each way's time, its ratio to the matmuls alone, and its memory."""

    def cell(timed: Results, name: str) -> str:
        ms, ratio = timed[name]["ms"], timed[name]["ms"] / timed["floor"]["ms"]
        return f"{ms:.2f} ms" + (name != "floor") * f"; {ratio:.2f}x; {timed[name]['gib']:.2f} GiB"

    shapes = results["timed"]
    rows = [
        [name.replace("floor", "The nine matmuls alone"), *(cell(x, name) for x in shapes.values())]
        for name in next(iter(shapes.values()))
    ]
    legend = "Each cell gives the time, its ratio to the bfloat16 matmuls alone, and the memory."
    return "\n\n".join([machine(results), legend, markdown(("", *shapes), rows)])
