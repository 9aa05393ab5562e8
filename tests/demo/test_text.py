import gzip

import pytest

from fusedjax.demo._harness import text
from fusedjax.demo._harness.errors import DemoError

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
    ("encoding", "sample"),
    [
        ("cp1252", "The “naïve” señor paid €5 at the café… déjà vu.\n"),
        ("cp1252", "Où est passé cet élève ? Il a mangé une crème brûlée près du château.\n"),
        ("cp1252", "Plain words come first.\n" * 20_000 + "Then a café, for £5.\n"),
        ("utf-8", "Plain words come first.\n" * 20_000 + "Then a café, for £5.\n"),
        ("cp1251", "Сегодня хорошая погода, и мы идём гулять по городу.\n"),
        ("shift_jis", "これは日本語の文章です。今日は天気がいいですね。\n"),
    ],
    ids=["English", "French", "late accent", "late accent in UTF-8", "Russian", "Japanese"],
)
def test_a_file_is_read_in_its_own_encoding(encoding, sample, tmp_path):
    file = tmp_path / "text.txt"
    file.write_bytes(sample.encode(encoding))
    assert text.read_text(file) == sample


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (gzip.compress(str(list(range(300))).encode(), mtime=0), "binary"),
        (bytes(100), "binary"),
        (SAMPLE.encode("utf-16")[:-1], "looks like UTF-16, but byte .* is not valid"),
    ],
    ids=["empty", "blank", "gzip", "zeros", "half a character"],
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
