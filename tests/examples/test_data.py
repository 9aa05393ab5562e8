"""What the examples read from a file, and which of its tokens count."""

import json
import types

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from common import batches, rows
from common.chat import Chat, Sequence
from common.options import Mistake


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module")
def chat(checkpoint):
    return Chat(checkpoint, length=90)


def counted(chat, sequences):
    return [chat.tokenizer.decode(each.tokens[each.counts]) for each in sequences]


def load(chat, file, **flags):
    flags = {"skip_bad_rows": False, "seed": 0, "held_out": 0, "most_held_out": 9} | flags
    args = types.SimpleNamespace(data=file, length=chat.length, **flags)
    return rows.load(args, chat.demonstration)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [user("a"), assistant("b"), user("c"), assistant("é")]}, ["b</s>é</s>"]),
        ({"messages": [user("a"), assistant("b"), user("unanswered")]}, ["b</s>"]),
        (
            {"messages": [user("a"), assistant("1</think>b"), user("c"), assistant("2</think>d")]},
            ["1</think>b</s>", "2</think>d</s>"],
        ),
        (
            {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]},
            ["d</s>"],
        ),
        ({"prompt": "1+1=", "completion": "2"}, ["2</s>"]),
        ({"text": "words</s>"}, ["words</s>"]),
    ],
)
def test_only_the_assistants_tokens_count(chat, row, expected):
    assert counted(chat, chat.demonstration(row)) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("q")], "chosen": [assistant("yes")], "rejected": [assistant("no")]},
        {"chosen": [user("q"), assistant("yes")], "rejected": [user("q"), assistant("no")]},
        {
            "prompt": "q",
            "chosen": [user("q"), assistant("yes")],
            "rejected": [user("q"), assistant("no")],
        },
        {"prompt": "q", "chosen": "yes", "rejected": "no"},
        {"chosen": "qyes", "rejected": "qno"},
    ],
)
def test_a_pair_has_its_prompt_once_and_counts_its_answers(chat, row):
    pair = chat.pair(row)
    assert counted(chat, pair) == ["yes</s>", "no</s>"]
    assert [chat.tokenizer.decode(each.tokens).count("q") for each in pair] == [1, 1]


def test_each_bad_row_is_reported_with_its_line_and_a_long_one_is_counted(chat, tmp_path, capsys):
    good, file = json.dumps({"text": "fine"}), tmp_path / "rows.jsonl"
    faults = {
        '{"text": ': "not one JSON value",
        "3": "must be an object",
        json.dumps({"Text": "a"}): "It has 'Text'",
        json.dumps({"text": 7}): "`text` must be text",
        json.dumps({"text": "\ud83d"}): "half of a character",
        json.dumps({"messages": [{"from": "human"}]}): "message 1 of `messages` needs a `role`",
        json.dumps({"messages": [user("a")]}): "no turn of the assistant",
        json.dumps({"messages": [user("</s>"), assistant("b")]}): "holds </s>",
    }
    file.write_text("\n".join([good, "", *faults, json.dumps({"text": 100 * "a"})]))
    with pytest.raises(Mistake) as raised:
        load(chat, file)
    for number, (line, cause) in enumerate(
        zip(str(raised.value).split("\n")[1:-1], faults.values(), strict=True), 3
    ):
        assert line.startswith(f"  line {number}: ")
        assert cause in line
    assert len(load(chat, file, skip_bad_rows=True)[0]) == 1
    assert "exceed --length 90 are left out (1):\n  line 11: 101 tokens" in capsys.readouterr().out


@pytest.mark.parametrize("way", ["utf-8-sig", "utf-16", "crlf", "list", "parquet"])
def test_a_file_gives_the_same_rows_however_it_is_saved(chat, way, tmp_path):
    data = [
        {"text": "007 caf\u00e9\u2028next"},
        {"messages": [user("a"), assistant("b") | {"name": "n"}]},
    ]
    text = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in data)
    file = tmp_path / ("rows.parquet" if way == "parquet" else "rows.jsonl")
    if way == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(data)), file)
    elif way.startswith("utf"):
        file.write_bytes(text.encode(way))
    else:
        file.write_bytes(
            (json.dumps(data) if way == "list" else text.replace("\n", "\r\n")).encode()
        )
    found = sorted(counted(chat, each) for each in load(chat, file)[0])
    assert found == [[data[0]["text"] + "</s>"], ["b</s>"]]


def test_filled_rows_hold_each_sequence_once_and_predict_none_from_another():
    sizes = np.random.default_rng(0).integers(2, 30, 200)
    sequences = [Sequence(np.full(n, at + 1), np.ones(n, bool)) for at, n in enumerate(sizes)]
    filled = batches.fill_rows(sequences, 32)
    arrays = batches.as_arrays(filled, len(filled) + 1, 32)
    assert len(filled) < 1.1 * sizes.sum() / 32
    assert np.bincount(arrays.tokens.ravel())[1:].tolist() == sizes.tolist()
    labels = np.asarray(arrays.labels())
    assert (labels >= 0).sum() == arrays.counts.sum() == (sizes - 1).sum()
    assert (labels == arrays.tokens)[labels >= 0].all()


def test_each_pass_takes_every_item_once_in_an_order_of_its_own():
    args, items = types.SimpleNamespace(batch_size=2, accumulate=2, seed=0), [*range(10)]
    taken = [each for step in range(5) for each in batches.of_step(args, items, step)]
    assert sorted(taken[:10]) == sorted(taken[10:]) == items
    assert taken[:10] != taken[10:]
