"""The pieces that every table and plot of figures is made from."""

import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

Results = dict[str, Any]

MISSED = " **missed**"


def against(figure: float, most: float | None) -> str:
    """Returns a figure, with its limit if it has one."""
    if most is None:
        return f"{figure:.2f}"
    return f"{figure:.2f} ({most:.2f})" + ("" if figure <= most else MISSED)


def machine(results: Results) -> str:
    """Names the card and the versions."""
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return f"One {results['device']}; {versions}."


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)


def save_plot(figure: Figure, path: pathlib.Path) -> None:
    """Writes an SVG, whose bytes are the same for the same results."""
    with mpl.rc_context({"svg.hashsalt": "fusedjax", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
