"""Turns rows, in the columns of TRL's datasets, into tokens and the mask of those that count."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

import jinja2
import numpy as np
import transformers

from common.messages import Messages, check_rendered, read_messages, read_tools
from common.options import Mistake
from common.rows import BadRow, Row, TooLong

# How a template asks for the time. transformers lets no caller replace that function.
_NOW = re.compile(r"""strftime_now\(\s*["']([^"']*)["']\s*\)""")


class Sequence(NamedTuple):
    """Token ids, and which of them the model is to predict."""

    tokens: np.ndarray
    counts: np.ndarray


class Chat:
    """A checkpoint's tokenizer and chat template. No sequence may have over `length` tokens.

    A template that prints the date prints that of `today`.
    """

    def __init__(self, checkpoint: str, length: int, today: datetime) -> None:
        try:
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(checkpoint)
        except (OSError, ValueError) as error:
            raise Mistake(f"The tokenizer of {checkpoint} cannot be loaded: {error}") from error
        self.length, self.today = length, today
        self.marks = [x.content for x in self.tokenizer.added_tokens_decoder.values() if x.special]

    def demonstration(self, row: Row) -> list[Sequence]:
        """Reads `messages`, `prompt` and `completion`, or `text`."""
        if "messages" in row:
            return self._answers(row, [], self._messages(row, "messages"))
        if "completion" in row:
            return self._completed(row, *self._same_kind(row, "prompt", "completion"))
        if "text" in row:
            return [self._plain("", _text(row, "text"))]
        raise _lacks(row, "`messages`, `prompt` and `completion`, or `text`")

    def pair(self, row: Row) -> list[Sequence]:
        """Reads `chosen` and `rejected`, which start with the prompt if that has no column."""
        answers = self._same_kind(row, "chosen", "rejected")
        if answers[0] == answers[1]:
            raise BadRow("`chosen` and `rejected` are the same.")
        shared = answers[0][: _in_common(*answers)]
        if "prompt" in row and not self._repeats_prompt(row, shared):
            prompt = self._same_kind(row, "prompt", "chosen")[0]
        elif shared:
            prompt, answers = shared, [each[len(shared) :] for each in answers]
        else:
            raise _lacks(row, "`prompt`, since `chosen` and `rejected` do not start with one")
        found = [self._completed(row, prompt, each) for each in answers]
        if any(len(each) > 1 for each in found):
            raise BadRow("the chat template rewrites earlier turns, so an answer must be one turn.")
        return [each[0] for each in found]

    def prompt(self, row: Row, room: int) -> np.ndarray:
        """Reads `prompt`, which must leave `room` for a completion."""
        (prompt,) = self._same_kind(row, "prompt")
        if isinstance(prompt, str):
            tokens = self._encoded(prompt, is_rendered=False)["input_ids"]
        elif prompt[-1]["role"] == "assistant":
            raise BadRow("`prompt` must end with a turn for the assistant to answer.")
        else:
            tokens = self._encoded(self._rendered(row, prompt, is_open=True))["input_ids"]
        if not tokens:
            raise BadRow("`prompt` is empty.")
        if len(tokens) + room > self.length:
            raise TooLong(len(tokens) + room)
        return np.array(tokens, np.int32)

    def _repeats_prompt(self, row: Row, shared: Any) -> bool:
        """Many datasets give whole conversations, and their prompt again in a column of its own."""
        if isinstance(shared, str):
            return False
        has_question = any(each["role"] == "user" for each in shared)
        if isinstance(row["prompt"], str):
            return has_question
        prompt = self._messages(row, "prompt")
        is_repeated = all(each in shared for each in prompt)
        if not is_repeated and has_question and prompt[-1]["role"] == "user":
            raise BadRow("`chosen` and `rejected` start with a prompt that differs from `prompt`.")
        return is_repeated

    def _same_kind(self, row: Row, *names: str) -> list[Any]:
        if not row.keys() >= set(names):
            raise _lacks(row, " and ".join(f"`{name}`" for name in names))
        read: Any = self._messages if isinstance(row[names[-1]], list) else _text
        return [read(row, name) for name in names]

    def _messages(self, row: Row, name: str) -> Messages:
        return read_messages(row, name, self.marks)

    def _completed(self, row: Row, prompt: Any, completion: Any) -> list[Sequence]:
        if isinstance(prompt, str):
            return [self._plain(prompt, completion)]
        return self._answers(row, prompt, completion)

    def _plain(self, prompt: str, completion: str) -> Sequence:
        end = self.tokenizer.eos_token or ""
        if not prompt + completion:
            raise BadRow("its text is empty.")
        text = prompt + completion.removesuffix(end) + end
        return self._sequence(text, [(len(prompt), len(text))], is_rendered=False)

    def _answers(self, row: Row, prompt: Messages, rest: Messages) -> list[Sequence]:
        """Returns one sequence, or more if the template changes a turn once others follow it."""
        found: list[tuple[str, list[tuple[int, int]]]] = []
        for text, span in self._turns(row, prompt + rest, len(prompt)):
            is_continued = found and text.startswith(found[-1][0])
            found.append((text, [*(found.pop()[1] if is_continued else []), span]))
        if not found:
            raise BadRow("it has no turn of the assistant to learn from.")
        return [self._sequence(*each) for each in found]

    def _turns(self, row: Row, messages: Messages, first: int) -> Iterator[tuple[str, Any]]:
        """Yields the text up to each answer's end, and where the answer lies in it."""
        for at in range(max(first, 1), len(messages)):
            if messages[at]["role"] == "assistant":
                text, start = self._turn(row, messages[:at], messages[at])
                check_rendered(messages[at], text[start:])
                yield text, (start, len(text))

    def _turn(self, row: Row, prompt: Messages, answer: Any) -> tuple[str, int]:
        def rendered(prompt: Messages) -> tuple[str, str]:
            whole = self._rendered(row, [*prompt, answer], is_open=False).rstrip()
            return self._rendered(row, prompt, is_open=True), whole

        before, text = rendered(prompt)
        if text.startswith(before):
            return text, len(before)
        # Mistral's templates rewrite a prompt once it is answered, so the answer is joined to the
        # prompt that the model sees. A longer last message shows what follows it in each text.
        last = prompt[-1] | {"content": prompt[-1]["content"] + "\N{SECTION SIGN}"}
        opening, rest = map(_common_end, (before, text), rendered([*prompt[:-1], last]))
        seen = before.removesuffix(opening)
        # The opening may end in a tag that the answer lacks, and whose first characters it shares.
        shared = re.sub(r"<[^<>]*$", "", rest[: _in_common(opening, rest)])
        return seen + rest, len(seen + shared)

    def _rendered(self, row: Row, messages: Messages, is_open: bool) -> str:
        if not self.tokenizer.chat_template:
            raise Mistake("The rows hold messages, and the checkpoint has no chat template.")
        try:
            tools = read_tools(row)
            template = self.tokenizer.get_chat_template(tools=tools)
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=_NOW.sub(lambda now: repr(self.today.strftime(now[1])), template),
                add_generation_prompt=is_open,
                tokenize=False,
                **row.get("chat_template_kwargs", {}),
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the chat template refuses it: {error}") from error

    def _encoded(self, text: str, is_rendered: bool = True) -> Any:
        has_start = is_rendered or text.startswith(self.tokenizer.bos_token or ())
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRow(f"it holds half of a character, {text[error.start]!r}.") from error
        options = {"return_offsets_mapping": True, "verbose": False}
        return self.tokenizer(text, add_special_tokens=not has_start, **options)

    def _sequence(self, text: str, spans: list[Any], is_rendered: bool = True) -> Sequence:
        encoded = self._encoded(text, is_rendered)
        if len(encoded["input_ids"]) > self.length:
            raise TooLong(len(encoded["input_ids"]))
        starts, ends = np.transpose(encoded["offset_mapping"])
        counts = np.any([(ends > start) & (starts < end) for start, end in spans], axis=0)
        if not counts[1:].any():
            raise BadRow("it has no token to predict.")
        return Sequence(np.array(encoded["input_ids"], np.int32), counts)


def _text(row: Row, name: str) -> str:
    if not isinstance(row[name], str):
        raise BadRow(f"`{name}` must be text here. Received {row[name]!r:.60}.")
    return row[name]


def _in_common(first: Any, second: Any) -> int:
    """Returns how many characters or messages both begin with."""
    if second[: len(first)] == first:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (x, y) in pairs if x != y), len(second))


def _common_end(first: str, second: str) -> str:
    return first[len(first) - _in_common(first[::-1], second[::-1]) :]


def _lacks(row: Row, columns: str) -> BadRow:
    return BadRow(f"it needs {columns}. It has {', '.join(map(repr, row)) or 'no column'}.")
