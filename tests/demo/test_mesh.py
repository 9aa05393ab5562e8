"""The demos on a mesh, in one process and in two."""

import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest

from fusedjax import models
from fusedjax.demo import mesh
from fusedjax.demo._harness import side_by_side, tokens
from fusedjax.demo._harness.command_line import main
from tests.demo.test_command_line import error_of
from tests.demo.test_post_training import _small_models, text  # noqa: F401
from tests.models.helpers import same_weights, tiny_model
from tests.models.meshes import needs_eight_devices

pytestmark = needs_eight_devices

# Runs the demo, and then loads and saves a checkpoint on the processes that it has joined.
PROCESS = """
import pathlib, sys
import jax
from fusedjax import models
from fusedjax.demo import mesh
from fusedjax.demo._harness import plan
from fusedjax.demo._harness.command_line import main

config = plan.model_config
plan.model_config = lambda *args, **sizes: config(*args, **sizes | {"layers": 1})
folder = pathlib.Path(sys.argv[1])
main(sys.argv[2:])
print("The demo has ended.", flush=True)

with mesh.entered({"fsdp": 2, "tensor": 2}) as axes:
    model = models.from_pretrained(folder / "first", axes=axes)
    assert not model.lm_head.kernel[...].is_fully_addressable
    models.save_pretrained(model, folder / f"from-{jax.process_index()}")
    assert (folder / "from-0" / "config.json").exists()
    try:
        models.save_pretrained(model, folder / "first" / "config.json")
    except OSError as error:
        print(f"Refused: {error}")
"""


def figures(output):
    return np.array(re.findall(r"-?\d+\.\d{4}\b", output), float)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def in_two_processes(folder, arguments):
    """Returns what each wrote to stdout, and to stderr."""
    arguments = [*arguments, "--coordinator", f"127.0.0.1:{free_port()}", "--processes", "2"]
    command = [sys.executable, "-c", PROCESS, str(folder), *arguments, "--process-id"]
    environment = {
        name: value for name, value in os.environ.items() if "_proxy" not in name.lower()
    }
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    # Files, since a process that filled a pipe would stall the other.
    files = [(folder / f"{index}.out", folder / f"{index}.err") for index in "01"]
    running = []
    try:
        for index, (out, err) in enumerate(files):
            with out.open("w") as stdout, err.open("w") as stderr:
                options = {"stdout": stdout, "stderr": stderr, "env": environment}
                running.append(subprocess.Popen([*command, str(index)], **options))
        codes = [each.wait(timeout=400) for each in running]
    finally:
        for each in running:
            each.kill()
    outputs, errors = ([pair[at].read_text("utf-8") for pair in files] for at in (0, 1))
    assert codes == [0, 0], errors
    return outputs, errors


@pytest.mark.slow
def test_two_processes_train_as_one_does_and_save_once(text, tmp_path, capsys):  # noqa: F811
    model = tiny_model(vocab_size=136, intermediate_size=40)
    models.save_pretrained(model, tmp_path / "first")
    arguments = ["--text", text, "--steps", "6", "--batch-size", "4"]
    outputs, errors = in_two_processes(tmp_path, [*arguments, "--mesh", "fsdp=2,tensor=2"])
    (first, first_saving), (second, second_saving) = (
        each.split("The demo has ended.") for each in outputs
    )
    main(arguments)
    want = figures(capsys.readouterr().out)

    assert "on 4 x cpu (fsdp=2,tensor=2), in 2 processes" in first
    assert len(want) == 8
    assert want[2] < want[0] - 1  # It learns, so a wrong gradient would show.
    np.testing.assert_allclose(figures(first), want, atol=1.5e-4)  # They have four decimals.
    assert "Gloo" not in first
    assert not second
    assert ["6/6" in each for each in errors] == [True, False]

    assert same_weights(models.from_pretrained(tmp_path / "from-0"), model)
    assert not (tmp_path / "from-1").exists()
    assert "Refused: `folder` must be a folder" in first_saving
    assert "Refused: Process 0 could not write" in second_saving


@pytest.mark.slow
@pytest.mark.parametrize(
    ("demo", "sizes"),
    [("grpo", "data=2,tensor=2"), ("dpo", "fsdp=2,sequence=2"), ("distill", "data=2,tensor=2")],
)
def test_a_post_training_loop_follows_one_device(demo, sizes, text, monkeypatch):  # noqa: F811
    results = []

    def run(experiment):
        """Only fusedjax's half, and no held-out data, which would double the time to compile."""
        steps = experiment.train(*experiment.start(), experiment.losses[0])
        results.extend((model.head.kernel.sharding, metrics["loss"]) for model, metrics in steps)

    monkeypatch.setattr(side_by_side, "run", run)
    arguments = [] if demo == "grpo" else ["--text", text]
    for options in ([], ["--mesh", sizes]):
        main([demo, *arguments, "--steps", "2", "--batch-size", "2", *options])
    shardings, losses = zip(*results, strict=True)
    assert [len(each.device_set) for each in shardings] == [1, 1, 4, 4]
    assert not shardings[-1].is_fully_replicated
    np.testing.assert_allclose(losses[2:], losses[:2], rtol=1e-4, atol=1e-6)


def test_default_sizes_grow_to_fit_the_mesh():
    with mesh.entered({"data": 3, "fsdp": 2}):
        assert mesh.batch_size(None, 64) == 66
        assert mesh.batch_size(3, 32, rows_each=4) == 3
        _, held_out = tokens.hold_out(np.arange(800), 64, 8, mesh.row_devices())
    assert held_out.shape == (6, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--mesh data=16", "at most the 8 devices .* needs 16"),
        ("--mesh data=2,fsdp=2 --batch-size 6", "multiple of 4, .* Received 6"),
        ("--mesh tensor=4", "the model's 2 heads. Received 4"),
        ("dpo --mesh fsdp=3", "the model's 64 features. Received 3"),
        ("--mesh sequence=3", "the 64 tokens in a row. Received 3"),
        ("grpo --mesh sequence=4", "the 10 tokens in a row. Received 4"),
        ("distill --mesh sequence=3", "the 32 tokens in a row. Received 3"),
        ("--processes 2", "Received no --mesh"),
        ("--processes 2 --mesh data=3", "2 processes .* which has 3"),
        ("--processes 2 --mesh data=2", "Add --coordinator and --process-id"),
        ("--processes 2 --mesh data=2 --process-id 0 --coordinator 127.0.0.1", "HOST:PORT"),
        ("--processes 2 --mesh data=2 --process-id 2 --coordinator 127.0.0.1:{}", "from 0 to 1"),
    ],
)
def test_mistakes_give_one_line(arguments, message):
    assert re.search(message, error_of(*arguments.format(free_port()).split()))


@pytest.mark.parametrize("sizes", ["model=2", "data", "data=0", "data=2,data=2", ""])
def test_a_mesh_must_be_names_and_sizes(sizes, capsys):
    with pytest.raises(SystemExit):
        main(["--mesh", sizes])
    assert "--mesh: must give each of data, fsdp, sequence, tensor" in capsys.readouterr().err
