"""The tables of attention, and of shared prefixes."""

from benchmarks.results.markdown import Results, machine, markdown

_OURS = {"triton": "Our kernels", "xla": "Our XLA"}


def attention_tables(results: Results) -> str:
    """Returns whole rows beside cuDNN and PyTorch, and the other kinds beside FlexAttention."""
    legend = (
        "The queries are `[batch, length, heads, head_dim]`, and four heads share a key head. "
        "Times are spent in kernels, and our default's is in bold. The ratio is that time over "
        "the fastest peer's, "
        "and the error is that of our kernels."
    )
    tables = [_table(results, peers) for peers in (("cuDNN", "PyTorch"), ("FlexAttention",))]
    return "\n\n".join([machine(results), legend, *tables])


def _table(results: Results, peers: tuple[str, ...]) -> str:
    rows, columns = [], (*_OURS, *peers)
    for name, each in results["timed"].items():
        if peers[0] in each:
            default = results["defaults"].get(name, "triton")
            ratio = each[default]["ms"] / min(each[peer]["ms"] for peer in peers)
            cells = {key: f"{each[key]['ms']:.2f} ms" if key in each else "" for key in columns}
            cells[default] = f"**{cells[default]}**"
            error = f"{each['triton']['error']:.1e}" if "error" in each["triton"] else ""
            rows.append([name.capitalize(), *cells.values(), f"{ratio:.2f}", error])
    return markdown(["Queries", *_OURS.values(), *peers, "Ratio", "Error"], rows)


def prefix_table(results: Results) -> str:
    """Returns each job unshared and packed."""
    rows = []
    for name, timed in results["timed"].items():
        ways = timed["unshared"], timed["packed"]
        rows.append([
            name,
            str(ways[1]["rows"]),
            *(f"{each['ms']:.0f} ms, {each['gib'] / each['rows']:.2f} GiB a row" for each in ways),
            f"{ways[0]['ms'] / ways[1]['ms']:.2f}x",
        ])  # fmt: skip
    times = " and ".join(f"{ms:.1f} ms for {count:,} rows" for count, ms in results["pack"])
    table = markdown(("Gradients of", "Rows", "Unshared", "Packed", "Speed-up"), rows)
    return "\n\n".join([machine(results), table, f"On the host, `pack` takes {times} of GRPO."])
