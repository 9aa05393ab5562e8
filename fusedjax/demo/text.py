"""The text to train on."""

import codecs
import re
from pathlib import Path

import numpy as np

from fusedjax.demo.errors import DemoError

# The whole text is tokenized in memory, and no demo run gets through this much of it.
MAX_BYTES = 16 * 2**20

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def builtin_text() -> str:
    """Returns the language reference behind Python's `help`."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise DemoError("This Python has no `pydoc_data` to train on. Pass --text FILE.") from error
    return "\n".join(topics.values())


def name_of(file: Path | None) -> str:
    """Returns what a report calls the text."""
    return "Python's language reference" if file is None else str(file)


def read_text(file: Path) -> str:
    """Returns the first `MAX_BYTES` of a Unicode text file, with Unix line endings."""
    try:
        with file.expanduser().open("rb") as stream:
            data, is_cut = stream.read(MAX_BYTES), bool(stream.read(1))
    except OSError as error:
        raise DemoError(f"--text must be a file to read. {file}: {error.strerror}.") from error

    encoding = _encoding(data)
    rule = "--text must be plain text in UTF-8, UTF-16 or UTF-32."
    binary = DemoError(
        f"{rule} {file} holds binary data or control characters. Unpack it, or export it as text."
    )
    try:
        # A cut may fall inside a character, which an incremental decoder holds back.
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=not is_cut)
    except UnicodeDecodeError as error:
        if encoding == "utf-8" and _CONTROL.search(data.decode("latin-1")):
            raise binary from error
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise DemoError(
            f"{rule} Line {line} of {file} is not valid {error.encoding}. Save it as UTF-8."
        ) from error
    if _CONTROL.search(text):
        raise binary
    if not text.strip():
        raise DemoError(f"--text must have some text in it, and {file} is empty.")
    if is_cut:
        print(f"Using the first {MAX_BYTES // 2**20} MiB of {file}.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _ENCODING_BY_MARK.items():
        if data.startswith(mark):
            return encoding
    # In UTF-16 without a mark, spaces and line breaks have a zero byte beside them.
    breaks = data.count(b" ") + data.count(b"\n")
    for encoding, unit in (("utf-16-le", "<u2"), ("utf-16-be", ">u2")):
        units = np.frombuffer(data, unit, count=len(data) // 2)
        if np.isin(units, list(b" \n")).sum() > breaks / 2:
            return encoding
    return "utf-8"
