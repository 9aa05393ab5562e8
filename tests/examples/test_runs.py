"""Each example as a user runs it, on a small model."""

import os
import pathlib
import re
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.models.checkpoint.adapters import assert_same_log_probs, load, log_probs
from tests.models.families.checkpoints import their_log_probs, transformers
from tests.models.helpers import assert_all_close, random_tokens

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
SAMPLES = {
    "sft": "conversations",
    "distill": "conversations",
    "dpo": "preferences",
    "grpo": "prompts",
}


def command(name, model, output, flags, data=None):
    data = data or EXAMPLES / "samples" / f"{SAMPLES[name]}.jsonl"
    usual = ["--length", "64", "--learning-rate", "0.01", "--held-out", "0.1"]
    return [sys.executable, EXAMPLES / f"{name}.py", model, data, output, *usual, *flags.split()]


def run(*arguments, status=0):
    result = subprocess.run(command(*arguments), capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr[-3000:]
    return result.stderr if status else result.stdout


def held_out(output, name):
    return [float(each) for each in re.findall(rf"Held out.* {name} (-?[\d.]+)", output)]


def weights(folder):
    (file,) = (folder / "model").glob("*.safetensors")
    return load_file(file)


def assert_transformers_agrees(folder):
    theirs, tokens = transformers.AutoModelForCausalLM.from_pretrained(folder), random_tokens(2, 9)
    assert_same_log_probs(
        log_probs(load(folder), {"tokens": tokens}), their_log_probs(theirs, tokens)
    )
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template


@pytest.mark.slow
def test_sft_learns_and_transformers_loads_the_result(checkpoint, tmp_path):
    before, after = held_out(run("sft", checkpoint, tmp_path, "--steps 20"), "loss")
    assert after < before / 2
    assert_transformers_agrees(tmp_path / "model")
    (log,) = (tmp_path / "logs").glob("events.out.tfevents.*")
    assert log.read_bytes().count(b"train/tokens_per_second") == 20


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--lora-rank 4 --four-bit --float8 --remat"])
def test_dpo_widens_the_margin(checkpoint, flags, tmp_path):
    before, after = held_out(run("dpo", checkpoint, tmp_path, f"--steps 8 {flags}"), "margin")
    assert abs(before) < 1e-3
    assert after > 1
    if not flags:
        assert_transformers_agrees(tmp_path / "model")


@pytest.mark.slow
def test_grpo_raises_the_users_reward_and_peft_loads_the_result(checkpoint, tmp_path):
    pytest.importorskip("peft")
    (tmp_path / "beside.py").write_text("MOST = 4\n")
    (tmp_path / "mine.py").write_text(
        "from beside import MOST\n"
        "def letters(completions, completion_ids, answer, rare, **rest):\n"
        "    assert len(answer) == len(completions) == len(completion_ids)\n"
        "    return [sum(map(str.islower, each[0]['content'])) / MOST for each in completions]\n"
    )
    flags = f"--reward {tmp_path}/mine.py:letters --max-new-tokens 4 --steps 30 --accumulate 2"
    data = tmp_path / "rows.jsonl"
    data.write_text('{"rare": 1, ' + (EXAMPLES / "samples/prompts.jsonl").read_text()[1:])
    output = run("grpo", checkpoint, tmp_path, f"{flags} --lora-rank 4 --beta 0.01", data)
    before, after = held_out(output, "reward")
    assert after > before + 0.3
    assert_transformers_agrees(tmp_path / "model")


@pytest.mark.slow
def test_a_student_nears_its_teacher(checkpoint, tmp_path):
    run("sft", checkpoint, tmp_path / "teacher", "--steps 20 --lora-rank 4 --merge")
    flags = f"--teacher {tmp_path}/teacher/merged --steps 20"
    before, after = held_out(run("distill", checkpoint, tmp_path / "student", flags), "loss")
    assert after < before / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_micro_batches_and_a_mesh_take_the_same_steps(checkpoint, name, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    ways = (
        "--batch-size 8",
        "--batch-size 2 --accumulate 4",
        "--batch-size 8 --mesh fsdp=2,tensor=2",
    )
    for number, flags in enumerate(ways):
        run(name, checkpoint, tmp_path / str(number), f"--steps 3 {flags}")
        assert_all_close(weights(tmp_path / str(number)), weights(tmp_path / "0"), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("sft", "--mesh fsdp=2"),
        (
            "grpo",
            f"--reward {EXAMPLES}/samples/rewards.py:is_right --max-new-tokens 8 --lora-rank 2",
        ),
    ],
    ids=["sft", "grpo"],
)
def test_a_killed_run_ends_as_one_that_was_not(checkpoint, name, flags, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    flags += " --steps 40 --save-every 3"
    run(name, checkpoint, tmp_path / "whole", flags)
    arguments = name, checkpoint, tmp_path / "killed", flags
    with subprocess.Popen(command(*arguments), stderr=subprocess.DEVNULL) as process:
        folder = tmp_path / "killed/checkpoints"
        # Its third checkpoint is then half written.
        while process.poll() is None and not (folder.exists() and any(folder.glob("9*"))):
            time.sleep(0.002)
        process.kill()
    assert not os.path.exists(tmp_path / "killed/model")
    assert "seed was 0, not 1" in run(*arguments[:3], f"{flags} --seed 1", status=2)
    assert re.search("Going on after step [69]", run(*arguments))
    whole, resumed = weights(tmp_path / "whole"), weights(tmp_path / "killed")
    assert all(np.array_equal(resumed[key], each) and each.any() for key, each in whole.items())
