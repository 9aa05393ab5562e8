"""Reads a dataset's rows, reports those that cannot be used, and holds some out."""

import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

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
            table = pyarrow.parquet.ParquetFile(file)
            kind = pyarrow.struct(table.schema_arrow)
            rows = (row for batch in table.iter_batches() for row in batch.to_pylist())
            yield from ((f"row {at}", _as_json(row, kind)) for at, row in enumerate(rows, 1))
            return
        data = file.read_bytes()
        text = data.decode(json.detect_encoding(data))
        if text.lstrip().startswith("["):  # One JSON list of all the rows
            yield from ((f"row {at}", row) for at, row in enumerate(json.loads(text), 1))
            return
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Mistake(
            f"{file} must be JSONL in UTF-8, or Parquet that is named so, and line {line} is not "
            "UTF-8. Save it as that, or unpack it if it is packed."
        ) from error
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise Mistake(f"{file} cannot be read: {error}") from error
    lines = enumerate(io.StringIO(text, newline=None), 1)
    yield from ((f"line {at}", line) for at, line in lines if line.strip())


def _as_json(value: Any, kind: Any) -> Any:
    """Parquet gives each record the keys of all the others, or else holds it as JSON."""
    if isinstance(value, str) and isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if isinstance(value, dict):
        given = (each for each in kind if value[each.name] is not None)
        return {each.name: _as_json(value[each.name], each.type) for each in given}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_json(each, kind.value_type) for each in value]
    return value


def _checked(row: Any) -> Row:
    if isinstance(row, str):
        try:
            row = json.loads(row.rstrip("\n"))
        except json.JSONDecodeError as error:
            raise BadRow(f"it is not one JSON value. {error.msg}: column {error.colno}.") from error
    if not isinstance(row, dict):
        raise BadRow(f"it must be an object with named columns, and is a {type(row).__name__}.")
    return {name: value for name, value in row.items() if value is not None}
