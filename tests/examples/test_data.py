"""What the examples read from a file, and which of its tokens count."""

import json
import types
from datetime import datetime

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from common import batches, rows
from common.chat import Chat, Sequence
from common.options import Mistake
from common.rows import BadRow

TODAY = datetime(2001, 2, 3)
WITH_CALLS = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module")
def chat(checkpoint):
    return Chat(checkpoint, length=90, today=TODAY)


@pytest.fixture
def with_template(checkpoint):
    def make(template):
        chat = Chat(checkpoint, length=500, today=TODAY)
        chat.tokenizer.chat_template = template
        return chat

    return make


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
        {
            "prompt": [user("q")],
            "chosen": [user("q"), assistant("yes")],
            "rejected": [user("q"), assistant("no")],
        },
        {
            "prompt": [user("q"), assistant("calling")],
            "chosen": [{"role": "tool", "content": "1"}, assistant("yes")],
            "rejected": [{"role": "tool", "content": "1"}, assistant("no")],
        },
        {"prompt": "q", "chosen": "yes", "rejected": "no"},
        {"chosen": "qyes", "rejected": "qno"},
    ],
)
def test_a_pair_has_its_prompt_once_and_counts_its_answers(chat, row):
    pair = chat.pair(row)
    assert counted(chat, pair) == ["yes</s>", "no</s>"]
    assert [chat.tokenizer.decode(each.tokens).count("q") for each in pair] == [1, 1]


def test_a_pair_with_no_prompt_is_a_bad_row(chat):
    with pytest.raises(BadRow, match=r"needs `prompt`.*It has 'question'"):
        chat.pair({"question": "q", "chosen": "yes", "rejected": "no"})


def test_a_pair_with_two_prompts_is_a_bad_row(chat):
    answers = {"chosen": [user("q"), assistant("yes")], "rejected": [user("q"), assistant("no")]}
    with pytest.raises(BadRow, match="differs from `prompt`"):
        chat.pair({"prompt": [user("other")], **answers})


def test_an_answer_counts_from_its_start_if_it_lacks_the_templates_opening_tag(with_template):
    chat = with_template(
        "{% for m in messages %}{{ m.content }};{% endfor %}{{ '<think>' * add_generation_prompt }}"
    )
    row = {"messages": [user("a"), assistant("<thing>")]}
    assert counted(chat, chat.demonstration(row)) == ["<thing>;"]


def test_an_answer_follows_the_prompt_that_the_model_would_see(with_template):
    # Like Mistral's, it puts the system's text in the user's turn only while that is the last.
    chat = with_template(
        "{% for m in messages[1:] %}{% if m.role == 'user' %}"
        "[{{ messages[0].content if loop.last }}{{ m.content }}]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    turns = [user("a"), assistant("b"), user("c"), assistant("d")]
    found = chat.demonstration({"messages": [{"role": "system", "content": "S"}, *turns]})
    assert counted(chat, found) == ["b</s>", "d</s>"]
    assert [chat.tokenizer.decode(x.tokens) for x in found] == ["[Sa]b</s>", "[a]b</s>[Sc]d</s>"]


def test_a_template_prints_the_date_on_which_the_run_began(with_template):
    chat = with_template("{{ strftime_now('%d %b %Y') }}")
    assert chat.tokenizer.decode(chat.prompt({"prompt": [user("a")]}, 1)) == "03 Feb 2001"


def calling(name, arguments, declared=()):
    schema = {"name": name, "parameters": {"properties": {x: {"type": "number"} for x in declared}}}
    call = {"function": {"name": name, "arguments": arguments}}
    answer = {"role": "assistant", "content": None, "tool_calls": [call]}
    return {"tools": [{"function": schema}], "messages": [user("a"), answer]}


@pytest.mark.parametrize(
    ("answer", "missing"),
    [
        (calling("add", {})["messages"][1], "a call of `add`"),
        (assistant("<think>\nwhy\n</think>b"), "'why' of an answer's `content`"),
        (assistant("b") | {"thinking": "add"}, "'add' of an answer's `thinking`"),
    ],
)
def test_what_a_template_leaves_out_makes_a_bad_row(with_template, answer, missing):
    chat = with_template("{% for m in messages %}{{ m.content.split('>')[-1] }};{% endfor %}")
    with pytest.raises(BadRow, match=f"leaves out {missing}"):
        chat.demonstration({"messages": [user("add"), answer]})


@pytest.mark.parametrize("way", ["as text", "padded", "parquet", "parquet of JSON"])
def test_a_call_reads_the_same_however_it_is_saved(with_template, way, tmp_path):
    chat, file = with_template(WITH_CALLS), tmp_path / f"rows.{way.split()[0]}"
    arguments = {"o": {"p": 1}, "x": 1}, {"o": {"q": 2}, "y": 2}
    data = [calling("f", each, "xyo") for each in arguments]
    table = pyarrow.Table.from_struct_array(pyarrow.array(data))
    if way == "parquet of JSON":
        messages = pyarrow.array([json.dumps(x["messages"]) for x in data], pyarrow.json_())
        table = table.drop_columns("messages").append_column("messages", messages)
    if way.startswith("parquet"):
        pyarrow.parquet.write_table(table, file)
    else:
        as_text = [calling("f", json.dumps(each), "xyo") for each in arguments]
        file.write_text(json.dumps(table.to_pylist() if way == "padded" else as_text))
    found = sorted(chat.tokenizer.decode(each[0].tokens) for each in load(chat, file)[0])
    assert found == [
        f"{json.dumps(row['tools'])}user:a;assistant:"
        f"{json.dumps(row['messages'][1]['tool_calls'][0]['function'])};"
        for row in data
    ]


def test_a_null_that_the_tool_allows_is_kept(with_template):
    chat, row = with_template(WITH_CALLS), calling("f", {"x": None, "y": None}, "xy")
    row["tools"][0]["function"]["parameters"]["properties"]["x"]["nullable"] = True
    row["tools"].insert(0, {"type": "web_search"})
    assert counted(chat, chat.demonstration(row)) == ['{"name": "f", "arguments": {"x": null}};']


def test_a_template_that_prints_one_of_two_calls_makes_a_bad_row(with_template):
    row = calling("add", {"x": 1})
    row["messages"][1]["tool_calls"] *= 2
    with pytest.raises(BadRow, match="leaves out a call of `add`"):
        with_template(WITH_CALLS).demonstration(row)


def test_a_line_in_another_encoding_is_named_and_garbles_no_other(chat, tmp_path):
    file, line = tmp_path / "rows.jsonl", '{"text": "caf\u00e9"}\n'
    file.write_bytes(20 * line.encode() + line.encode("cp1252"))
    with pytest.raises(Mistake, match="line 21 is not UTF-8"):
        load(chat, file)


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
