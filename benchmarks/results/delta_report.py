"""The tables of the gated delta rule and its convolution."""

from benchmarks.results.markdown import Results, machine, markdown

_LABELS = {"triton": "Our kernels", "xla": "Our XLA"}
# A column appears if any row has its figure.
_COLUMNS = {
    "ms": ("Wall time", "{:.2f} ms"),
    "kernel_ms": ("In kernels", "{:.2f} ms"),
    "gib": ("Memory", "{:.2f} GiB"),
    "error": ("Error", "{:.1e}"),
    "first_call_s": ("First call", "{:.1f} s"),
}


def tables(results: Results) -> str:
    """Returns the rule beside FLA, and then the convolution."""
    return "\n\n".join([
        machine(results),
        "FLA is the flash-linear-attention library for PyTorch. Any wall time includes the time "
        "that the host takes to launch the kernels.",
        _rule_table(results["rule"]),
        "The convolution's bandwidth is a share of the best in its run, which includes SwiGLU.",
        _conv_table(results["conv"]),
    ])  # fmt: skip


def _rule_table(rule: Results) -> str:
    runs = [(kind, name, each) for kind, timed in rule.items() for name, each in timed.items()]
    columns = {key: each for key, each in _COLUMNS.items() if any(key in run[2] for run in runs)}
    rows = []
    for kind, name, each in runs:
        cells = [
            form.format(each[key]) if key in each else "" for key, (_, form) in columns.items()
        ]
        rows.append([kind, _LABELS.get(name, name), *cells])
    return markdown(["`gated_delta_rule`", "", *(title for title, _ in columns.values())], rows)


def _conv_table(conv: Results) -> str:
    rates = {name: each["bytes"] / each["ms"] for name, each in conv.items()}
    rows = [
        (label, f"{conv[name]['ms']:.2f} ms", f"{rates[name] / max(rates.values()):.0%}")
        for name, label in _LABELS.items()
    ]
    return markdown(("`causal_conv1d`", "In kernels", "Bandwidth"), rows)
