"""Reads a dataset's rows, reports those that cannot be used, and holds some out."""

import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import chardet
import numpy as np
import pyarrow
import pyarrow.parquet
from tqdm import tqdm

from common.options import Mistake

Row = dict[str, Any]
Example = TypeVar("Example")

_MOST_REPORTED = 10


class BadRow(Exception):
    """Says what is wrong with a row."""


class TooLong(Exception):
    """Holds how many tokens a row needs."""


def load(args: Any, convert: Callable[[Row], Example]) -> tuple[list[Example], list[Example]]:
    """Returns the examples to train on, and those to evaluate on."""
    examples, bad, long = [], [], []
    for place, row in tqdm(_read(args.data), "Reading", unit=" rows", leave=False, disable=None):
        try:
            examples.append(convert(_checked(row)))
        except BadRow as error:
            bad.append(f"{place}: {error}")
        except TooLong as error:
            long.append(f"{place}: {error} tokens")
    if bad and not args.skip_bad_rows:
        report = _listed(bad, f"of {args.data} cannot be used")
        raise Mistake(f"{report}\nRepair them, or pass --skip-bad-rows.")
    for places, why in ((bad, "cannot be used"), (long, f"exceed --length {args.length}")):
        if places:
            print(_listed(places, f"that {why} are left out"))
    if not examples:
        raise Mistake(f"{args.data} has no row to train on.")
    order = np.random.default_rng(args.seed).permutation(len(examples))
    count = min(int(np.ceil(args.held_out * len(order))), args.most_held_out, len(order) - 1)
    print(f"Training on {len(order) - count:,} rows, and evaluating on {count:,}.")
    return [examples[at] for at in order[count:]], [examples[at] for at in order[:count]]


def _listed(places: list[str], what: str) -> str:
    more = [f"and {len(places) - _MOST_REPORTED:,} more"] * (len(places) > _MOST_REPORTED)
    return "\n  ".join([f"Rows {what} ({len(places):,}):", *places[:_MOST_REPORTED], *more])


def _read(file: Path) -> Iterator[tuple[str, Any]]:
    """Yields where each row is, and its values or its line of JSON."""
    try:
        if file.suffix.lower() in (".parquet", ".pq"):
            batches = pyarrow.parquet.ParquetFile(file).iter_batches()
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"row {at}", _without_nulls(row)) for at, row in enumerate(rows, 1))
            return
        data = file.read_bytes()
        encoding = chardet.detect(data, max_bytes=len(data) or 1, prefer_superset=True)["encoding"]
        if encoding is None:
            raise Mistake(
                f"{file} must be JSONL, or Parquet that is named so. Unpack it if packed."
            )
        text = data.decode(encoding)
        if text.lstrip().startswith("["):  # One JSON list of all the rows
            yield from ((f"row {at}", row) for at, row in enumerate(json.loads(text), 1))
            return
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise Mistake(f"{file} cannot be read: {error}") from error
    lines = enumerate(io.StringIO(text, newline=None), 1)
    yield from ((f"line {at}", line) for at, line in lines if line.strip())


def _without_nulls(value: Any) -> Any:
    """Parquet gives each record the keys of all the others, and a template would print them."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _checked(row: Any) -> Row:
    if isinstance(row, str):
        try:
            row = json.loads(row.rstrip("\n"))
        except json.JSONDecodeError as error:
            raise BadRow(f"it is not one JSON value. {error.msg}: column {error.colno}.") from error
    if not isinstance(row, dict):
        raise BadRow(f"it must be an object with named columns, and is a {type(row).__name__}.")
    return {name: value for name, value in row.items() if value is not None}
