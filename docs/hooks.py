"""Gives each Python file that a page links to a page of its own.

A link such as `../fusedjax/demo/grpo.py` then works on a git host and in the built site.
"""

import pathlib
import re

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

_ROOT = pathlib.Path(__file__).parent.parent
_SOURCE_LINK = re.compile(r"\]\(\.\./([\w/]+\.py)\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the pages. A file that does not exist gets none, so its link fails the build."""
    pages = files.documentation_pages()
    for path in {path for page in pages for path in _SOURCE_LINK.findall(page.content_string)}:
        if (_ROOT / path).is_file():
            text = f"# {path}\n\n````python\n{(_ROOT / path).read_text('utf-8')}````\n"
            options = {"content": text, "inclusion": InclusionLevel.NOT_IN_NAV}
            files.append(File.generated(config, f"source/{path}.md", **options))
    return files


def on_page_markdown(markdown: str, **unused: object) -> str:
    """Points the links at those pages."""
    return _SOURCE_LINK.sub(r"](source/\1.md)", markdown)
