"""The text to train on."""

import codecs
from pathlib import Path

from fusedjax.demo._harness.errors import DemoError

# The whole text is tokenized in memory, and no demo run gets through this much of it.
MAX_BYTES = 16 * 2**20


def load(file: Path | None) -> tuple[str, str]:
    """Returns what a report calls the text, and the text."""
    if file is None:
        return "Python's language reference", builtin_text()
    return str(file), read_text(file)


def builtin_text() -> str:
    """Returns the language reference behind Python's `help`."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise DemoError("This Python has no `pydoc_data` to train on. Pass --text FILE.") from error
    return "\n".join(topics.values())


def read_text(file: Path) -> str:
    """Returns the first `MAX_BYTES` of a text file in any encoding, with Unix line endings."""
    import chardet

    try:
        with file.expanduser().open("rb") as stream:
            data, is_cut = stream.read(MAX_BYTES), bool(stream.read(1))
    except OSError as error:
        raise DemoError(f"--text must be a file to read. {file}: {error.strerror}.") from error

    encoding = chardet.detect(data, max_bytes=MAX_BYTES, prefer_superset=True)["encoding"]
    if encoding is None:
        raise DemoError(
            f"--text must be plain text, and {file} holds binary data. Unpack it, or export it "
            "as text."
        )
    try:
        # A cut may fall inside a character, which an incremental decoder holds back.
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=not is_cut)
    except UnicodeDecodeError as error:
        raise DemoError(
            f"--text must be in one encoding. {file} looks like {encoding}, but byte "
            f"{error.start} is not valid there. Save it as UTF-8."
        ) from error
    if not text.strip():
        raise DemoError(f"--text must have some text in it, and {file} is empty.")
    part = f"the first {MAX_BYTES // 2**20} MiB of " if is_cut else ""
    print(f"Reading {part}{file} as {encoding}.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
