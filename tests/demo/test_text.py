import gzip

import pytest

from fusedjax.demo import text
from fusedjax.demo.errors import DemoError

SAMPLE = "Grüße aus Köln,\n世界 🙂 and more.\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [
        *((name, mark) for name in ("utf-8", "utf-16-le", "utf-16-be") for mark in ("", "\ufeff")),
        ("utf-32-le", "\ufeff"),
        ("utf-32-be", "\ufeff"),
    ],
)
def test_every_way_of_saving_reads_the_same(encoding, mark, newline, tmp_path):
    file = tmp_path / "text.txt"
    file.write_bytes((mark + SAMPLE.replace("\n", newline)).encode(encoding))
    assert text.read_text(file) == SAMPLE


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (gzip.compress(SAMPLE.encode(), mtime=0), "binary"),
        (bytes(100), "binary"),
        (b"One stray \0 is no sign of UTF-16.\n", "control characters"),
        ("one\ntwo\ncafé au lait".encode("cp1252"), "Line 3 .* not valid utf-8"),
        (SAMPLE.encode("utf-16")[:-1], "Line 2 .* not valid utf-16"),
    ],
)
def test_a_file_that_is_not_text_is_named(data, message, tmp_path):
    file = tmp_path / "text.txt"
    file.write_bytes(data)
    with pytest.raises(DemoError, match=message) as raised:
        text.read_text(file)
    assert str(file) in str(raised.value)


def test_a_large_file_is_cut_between_characters_and_says_so(tmp_path, capsys):
    file = tmp_path / "text.txt"
    file.write_text("世" * text.MAX_BYTES, encoding="utf-8")
    assert text.read_text(file) == "世" * (text.MAX_BYTES // 3)
    assert "first 16 MiB" in capsys.readouterr().out
