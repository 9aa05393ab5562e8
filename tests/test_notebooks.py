"""Runs each notebook at its small size, without Jupyter, and checks what it claims to show."""

import ast
import importlib.machinery
import importlib.util
import json
import pathlib
import shutil
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.donation import assert_updates_in_place
from tests.smollm2 import why_unavailable

ROOT = pathlib.Path(__file__).parent.parent
NOTEBOOKS = MEMORY, GRPO, DPO, QWEN, OWN_LOSS = (
    "1_less_memory.ipynb",
    "2_fine_tuning_and_grpo.ipynb",
    "3_distillation_and_dpo.ipynb",
    "4_qwen3_5_packing_and_ulysses.ipynb",
    "5_your_own_loss.ipynb",
)


def read(name):
    return json.loads((ROOT / "notebooks" / name).read_text("utf-8"))


def code_cells(name):
    return ["".join(cell["source"]) for cell in read(name)["cells"] if cell["cell_type"] == "code"]


def test_every_notebook_is_tested():
    assert sorted(path.name for path in ROOT.glob("notebooks/*.ipynb")) == list(NOTEBOOKS)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_has_the_same_set_up_and_no_outputs(name):
    assert read(name)["nbformat"] == 4
    assert code_cells(name)[0] == code_cells(MEMORY)[0]
    for cell in read(name)["cells"]:
        assert not cell.get("outputs")
        assert cell.get("execution_count") is None


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_uses_only_public_names(name):
    names = set()
    for node in ast.walk(ast.parse("\n".join(code_cells(name)))):
        for field in ("attr", "module", "name"):
            names.update((getattr(node, field, None) or "").split("."))
    assert not {each for each in names - {"__init__", "__call__"} if each.startswith("_")}
    assert "demo" not in names


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_never_picks_float16(name):
    assert "jnp.float16" not in "".join(code_cells(name))


@pytest.fixture
def set_up(monkeypatch):
    """Runs the set-up cell against a stand-in for pip, and returns the commands that it ran."""

    def run(source, *, spec=None, has_gpu=False, pip_error=""):
        commands, namespace = [], {"SOURCE": source}

        def pip(command, **options):
            commands.append(command)
            return subprocess.CompletedProcess(command, int(bool(pip_error)), "", pip_error)

        assignment, rest = code_cells(MEMORY)[0].split("\n", 1)
        assert assignment.startswith("SOURCE = ")
        with monkeypatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", lambda name: spec)
            patch.setattr(shutil, "which", lambda name: name if has_gpu else None)
            patch.setattr(subprocess, "run", pip)
            exec(rest, namespace)
        return commands

    return run


def test_set_up_does_nothing_if_fusedjax_is_installed(set_up):
    assert set_up("", spec=importlib.util.find_spec("fusedjax")) == []


@pytest.mark.parametrize("source", ["", "fusedjax", "no/such/folder"])
def test_set_up_refuses_what_is_no_source(set_up, source, monkeypatch):
    monkeypatch.chdir(ROOT)  # Here the empty path would name a project.
    with pytest.raises(ValueError, match=f"Set SOURCE .* Received '{source}'"):
        set_up(source)


def test_set_up_installs_a_clone_that_python_takes_for_a_namespace_package(set_up):
    spec = importlib.machinery.ModuleSpec("fusedjax", None, is_package=True)
    [command] = set_up(str(ROOT), spec=spec)
    assert command[:4] == [sys.executable, "-m", "pip", "install"]
    assert f"fusedjax[models] @ {ROOT.resolve().as_uri()}" in command


def test_set_up_installs_from_git_with_the_gpu_extra(set_up):
    source = f"git+{ROOT.as_uri()}"
    [command] = set_up(source, has_gpu=True)
    assert f"fusedjax[models,cuda12] @ {source}" in command


def test_set_up_shows_why_pip_failed(set_up):
    with pytest.raises(RuntimeError, match="SOURCE:\nNo such branch"):
        set_up(str(ROOT), pip_error="No such branch")


@pytest.fixture
def run(monkeypatch, quick_cpu_compilation):
    """Runs a notebook, and returns its variables."""
    monkeypatch.setenv("FUSEDJAX_NOTEBOOK_SIZE", "small")
    plt.switch_backend("Agg")
    shown = []

    def show():
        plt.gcf().canvas.draw()
        shown.append(plt.gcf())
        plt.close()

    def run(name):
        variables = {"__name__": "__main__"}
        for number, cell in enumerate(code_cells(name)):
            exec(compile(cell, f"{name}, code cell {number}", "exec"), variables)
        assert shown
        return types.SimpleNamespace(**variables)

    monkeypatch.setattr(plt, "show", show)
    return run


@pytest.mark.slow
def test_two_lines_save_memory_and_keep_the_loss(run, monkeypatch):
    if jax.default_backend() == "gpu":
        # There the small batch would be one chunk, which saves nothing.
        monkeypatch.delenv("FUSEDJAX_NOTEBOOK_SIZE")
    n = run(MEMORY)
    assert n.memory["fusedjax"] < 0.6 * n.memory["Optax"]
    assert n.losses["fusedjax"][-1] < n.losses["fusedjax"][0] - 2
    rtol = 1e-4 if jnp.float32 == n.DTYPE else 3e-2
    np.testing.assert_allclose(n.losses["fusedjax"], n.losses["Optax"], rtol=rtol)
    state = n.model, n.optimizer
    assert_updates_in_place(n.train_step.lower(n.fused_loss, *state, n.batch), state)


@pytest.mark.slow
def test_fine_tuning_and_then_grpo_raise_the_accuracy(run):
    if reason := why_unavailable():
        pytest.skip(reason)
    n = run(GRPO)
    assert n.losses[-1] < n.losses[0] / 4
    at_first, fine_tuned, after_grpo = n.accuracy.values()
    assert at_first < fine_tuned < after_grpo - 0.1
    assert after_grpo > 0.8
    state = n.adapters, n.optimizer
    assert_updates_in_place(n.train_step.lower(n.grpo_loss, *state, n.frozen, n.batch), state)
    assert n.batch[-1].old_log_probs is None
    np.testing.assert_array_equal(n.packing.unpack(n.packing.tokens), n.tokens * n.is_text)


@pytest.mark.slow
def test_the_student_nears_its_teacher_and_learns_the_preference(run):
    n = run(DPO)
    assert n.taught["loss"][-1] < n.taught["loss"][0] - 2
    assert n.student_metrics["soft_loss"] < n.distilled["soft_loss"][0] / 4
    assert abs(n.tuned["margin"][0]) < 0.01
    assert n.dpo_metrics["margin"] > 0.05
    pairs = n.make_pairs(n.held_out)
    np.testing.assert_array_equal(pairs[:, 0], n.held_out)
    state = n.student, n.nnx.Optimizer(n.student, n.optax.adamw(1e-3), wrt=n.nnx.Param)
    assert_updates_in_place(n.train_step.lower(n.dpo_loss, *state, (n.reference, pairs)), state)


@pytest.mark.slow
def test_qwen3_5_learns_and_neither_packing_nor_ulysses_changes_it(run):
    n = run(QWEN)
    assert n.losses[-1] < n.losses[0] - 1.5
    assert n.segment_ids.max() > 1
    assert n.packing_gap < (1e-5 if n.model.dtype == jnp.float32 else 3e-2)
    assert n.ulysses_gap < 2e-5
    assert n.memory[4] < n.memory[1] / 2
    state = n.model, n.optimizer
    assert_updates_in_place(n.train_step.lower(*state, n.pack()), state)


@pytest.mark.slow
def test_your_own_losses_learn_and_match_pytorch(run):
    n = run(OWN_LOSS)
    assert n.losses[-1] < n.losses[0] - 1.5
    assert len(n.errors) == 6
    assert all(error < 1e-5 for error in n.errors.values()), n.errors
    state = n.model, n.optimizer
    assert_updates_in_place(n.train_step.lower(*state, (n.x, n.bins)), state)
