import os
import re
import subprocess
import sys

import jax
import pytest

from fusedjax import models
from fusedjax.demo import training
from fusedjax.demo._harness import side_by_side, text
from fusedjax.demo._harness.command_line import main
from tests.models.helpers import tiny_model


def row(output, label):
    """Returns fusedjax's and Optax's figures."""
    line = next(line for line in output.splitlines() if line.startswith(label))
    return [float(number) for number in re.findall(r"\d+\.?\d*", line.replace(",", ""))]


def assert_learns_as_optax_does(output, drop):
    before, after = row(output, "Held-out loss, before"), row(output, "Held-out loss, after")
    assert before[0] == before[1]
    assert max(after) < before[0] - drop
    # An accelerator trains in bfloat16.
    assert after[0] == pytest.approx(after[1], abs=0.05)
    gap = float(re.search(r"loss curves: (\S+),", output)[1])
    assert gap < (1e-3 if jax.default_backend() == "cpu" else 0.1)
    assert min(row(output, "Step time")) > 0


@pytest.mark.slow
def test_the_default_run_needs_no_extras():
    script = (
        "import runpy, sys;"
        "sys.modules.update(dict.fromkeys(['safetensors', 'huggingface_hub', 'tokenizers']));"
        "runpy.run_module('fusedjax.demo', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "--steps", "8", "--batch-size", "4"]
    # On a GPU, this process has already reserved most of the memory.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert re.search(r"Implementation: (xla|triton), because \w+", result.stdout)
    assert "8/8" in result.stderr
    assert_learns_as_optax_does(result.stdout, drop=0.3)


@pytest.fixture
def checkpoint(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    folder = tmp_path / "checkpoint"
    models.save_pretrained(tiny_model(), folder)
    letters = tokenizers.models.BPE({chr(code): code for code in range(128)}, [])
    tokenizers.Tokenizer(letters).save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.mark.slow
def test_fine_tuning_a_checkpoint_on_a_users_file(checkpoint, tmp_path, capsys):
    file = tmp_path / "notes.txt"
    file.write_text("one two\n" * 200, encoding="utf-16", newline="\r\n")
    main(["--model", checkpoint, "--text", str(file), "--steps", "40"])
    output = capsys.readouterr().out
    assert f"{file}, 1,600 tokens, 7 distinct" in output
    assert_learns_as_optax_does(output, drop=0.1)


def error_of(*arguments):
    with pytest.raises(SystemExit) as raised:
        main(list(map(str, arguments)))
    assert re.fullmatch(r"error: [^\n]+", raised.value.code)
    return raised.value.code


def test_mistakes_give_one_line(checkpoint, tmp_path):
    short = tmp_path / "short.txt"
    short.write_text("Too short.")
    assert "It has 10." in error_of("--model", checkpoint, "--text", short)
    assert "absent.txt" in error_of("--text", tmp_path / "absent.txt")
    assert "must be a file" in error_of("--text", tmp_path)
    assert "no folder" in error_of("--model", tmp_path / "absent")
    (tmp_path / "checkpoint" / "tokenizer.json").unlink()
    assert "tokenizer.json" in error_of("--model", checkpoint)


@pytest.mark.parametrize("steps", ["0", "-3", "2.5"])
def test_steps_must_be_a_count(steps, capsys):
    with pytest.raises(SystemExit):
        main(["--steps", steps])
    assert "--steps: must be a whole number" in capsys.readouterr().err


def test_running_out_of_memory_is_reported(checkpoint, monkeypatch, capsys):
    def exhausted(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(text, "builtin_text", lambda: "one two\n" * 200)
    monkeypatch.setattr(training, "plain_loss", exhausted)
    main(["--model", checkpoint, "--steps", "1"])
    output = capsys.readouterr().out
    assert len(row(output, "Step time")) == 1
    assert "Optax's whole logits did not fit" in output

    monkeypatch.setattr(side_by_side, "_measure", exhausted)
    assert "smaller --batch-size" in error_of("--model", checkpoint)
