"""The pieces that every table and plot of figures is made from."""

import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

Results = dict[str, Any]


def machine(results: Results) -> str:
    """Names the card and the versions, and gives any `note`, which measuring again drops."""
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return (
        f"Measured on one {results['device']}, with {versions}. {results.get('note', '')}".strip()
    )


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)


def save_plot(figure: Figure, path: pathlib.Path) -> None:
    """Writes an SVG, whose bytes are the same for the same results."""
    with mpl.rc_context({"svg.hashsalt": "fusedjax", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
