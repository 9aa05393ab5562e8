"""A reward for `grpo.py`. Each column of the data comes as a list, under its own name."""

import re
from typing import Any


def is_right(completions: list[Any], answer: list[Any], **other_columns: Any) -> list[float]:
    """Gives 1 if a completion's last number is its row's `answer`, and 0 if not."""
    texts = (each if isinstance(each, str) else each[-1]["content"] for each in completions)
    found = (re.findall(r"-?\d+", text)[-1:] for text in texts)
    return [float(last == [str(right)]) for last, right in zip(found, answer, strict=True)]
