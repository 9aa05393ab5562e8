"""The delta rule's tables, with each target beside its figure."""

from benchmarks.markdown import MISSED, Results, against, machine, markdown

_MOST_FIRST_CALL_SECONDS, _LEAST_BANDWIDTH = 30, 0.75
_FORMATS = {"ms": "{:.2f} ms", "gib": "{:.2f} GiB", "error": "{:.1e}"}


def tables(results: Results) -> str:
    """Returns the rule beside FLA, and then the convolution."""
    header = ("`gated_delta_rule`", "", "Time", "Memory", "Error", "First call, s")
    rows = [
        (kind, name, *_cells(figures, timed.get("FLA"), is_judged=name == "triton"))
        for kind, timed in results["rule"].items()
        for name, figures in timed.items()
    ]
    rates = {name: each["bytes"] / each["ms"] for name, each in results["conv"].items()}
    shares = {name: rates[name] / max(rates.values()) for name in ("triton", "xla")}
    conv_rows = [
        (
            name,
            _FORMATS["ms"].format(results["conv"][name]["ms"]),
            f"{share:.0%}" + MISSED * (name == "triton" and share < _LEAST_BANDWIDTH),
        )
        for name, share in shares.items()
    ]
    conv_header = ("`causal_conv1d`", "Time", f"Of the best bandwidth ({_LEAST_BANDWIDTH:.0%})")
    return "\n\n".join([machine(results), markdown(header, rows), markdown(conv_header, conv_rows)])


def _cells(figures: Results, peer: Results | None, is_judged: bool) -> list[str]:
    to_beat = peer if is_judged else None
    cells = [
        form.format(figures[key]) + MISSED * (to_beat is not None and figures[key] > to_beat[key])
        for key, form in _FORMATS.items()
    ]
    if "first_call_s" not in figures:
        return [*cells, ""]
    return [
        *cells,
        against(figures["first_call_s"], _MOST_FIRST_CALL_SECONDS if is_judged else None),
    ]
