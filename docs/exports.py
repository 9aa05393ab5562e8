"""Fills in the part of the API page that lists every export which the page places nowhere else."""

import fusedjax

_MARK = "<!-- Every other export -->"


def on_page_markdown(markdown: str, **unused: object) -> str:
    """The subpackages have pages of their own."""
    placed = markdown.splitlines()
    names = (name for name in fusedjax.__all__ if callable(getattr(fusedjax, name)))
    lines = (f"::: fusedjax.{name}" for name in names)
    return markdown.replace(_MARK, "\n\n".join(line for line in lines if line not in placed))
