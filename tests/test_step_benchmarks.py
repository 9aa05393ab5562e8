"""The benchmarks of whole steps, at sizes that any machine runs. Nothing here judges speed."""

import importlib
import sys

import jax
import numpy as np
import pytest

from benchmarks.jobs import fine_tuning, iteration, problems, runs, with_flax
from benchmarks.jobs.problems import Outcome, Problem
from benchmarks.results import experts_report, fine_tuning_report, iteration_report
from benchmarks.results import step_report as report
from tests.models.qwen3_5 import helpers as qwen3_5

SMALL = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "initializer_range": 0.1}
LLAMA = problems.LLAMA | SMALL | {"num_hidden_layers": 1, "num_attention_heads": 8}
QWEN = problems.QWEN3_5 | qwen3_5.TEXT | SMALL | {"tie_word_embeddings": True}
MACHINE = {"device": "card", "versions": {}}


@pytest.fixture(autouse=True)
def _briefly_on_the_cpu(monkeypatch, quick_cpu_compilation):
    """On a GPU, Liger would patch transformers for the other tests too."""
    monkeypatch.setattr(problems, "_LEAST_SECONDS", 0)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Liger installs on Linux alone")
@pytest.mark.parametrize(
    "problem",
    [
        Problem(QWEN, "SFT", (2, 12)),
        Problem(LLAMA, "GRPO", (2, 12), remat=True),
        Problem(LLAMA, "distillation", (2, 12)),
        Problem(LLAMA, "packed SFT", (2, 24)),
    ],
    ids=lambda problem: problem.task,
)
def test_the_three_libraries_take_the_same_step(problem, tmp_path):
    outcomes = with_flax.measure(problem, tmp_path)
    with_torch = importlib.import_module("benchmarks.jobs.with_torch")
    outcomes["transformers"] = with_torch.measure(problem, tmp_path, "cpu")
    timed = runs.compared(problem, outcomes)
    assert all(0 < timed[name]["gradient_gap"] < 0.06 for name in ("stock", "transformers"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Liger installs on Linux alone")
@pytest.mark.parametrize("settings", [problems.GEMMA3, problems.GPT_OSS], ids=["gemma", "gpt-oss"])
def test_the_other_families_take_transformers_step_and_are_reported(settings, tmp_path):
    sizes = {"num_hidden_layers": 2, "head_dim": 8, "sliding_window": 4}
    problem = Problem(settings | SMALL | sizes, "SFT", (2, 12))
    outcomes = with_flax.measure(problem, tmp_path)
    with_torch = importlib.import_module("benchmarks.jobs.with_torch")
    outcomes["transformers"] = with_torch.measure(problem, tmp_path, "cpu")
    timed = runs.compared(problem, outcomes)
    assert timed["transformers"]["gradient_gap"] > 0
    header, _, row = report.families_table(MACHINE | {"timed": {"SFT": timed}}).splitlines()[-3:]
    assert (header.count("|"), row.count(" ms")) == (4, 2)


@pytest.mark.parametrize(("loss", "gradient"), [(1.1, 1), (1, 2), (1, np.nan)])
def test_a_step_that_differs_stops_the_run(loss, gradient):
    ours, other = Outcome({}, 1, np.ones(2)), Outcome({}, loss, np.full(2, gradient))
    with pytest.raises(SystemExit, match="the loss of stock"):
        runs.compared(None, {"fusedjax": ours, "transformers": None, "stock": other})


def test_the_most_tokens_are_ones_that_ran(monkeypatch):
    costs, tried = {"fusedjax": 1, "stock": 10}, []
    limits = {"fusedjax": 850, "stock": 960}

    def attempt(name, problem, folder, is_timed):
        tried.append(problem.shape[0])
        return "ran" if problem.shape[0] * costs[name] <= limits[name] else None

    monkeypatch.setattr(with_flax, "_planned_bytes", lambda n, p: 100 + costs[n] * p.shape[0])
    monkeypatch.setattr(with_flax, "_try", attempt)
    found = with_flax.most_tokens(Problem(LLAMA, "SFT", (2, 10)), "", limit=1000)
    assert tried == [900, 857, 816, 90, 95, 100]
    assert found == {"fusedjax": 8160, "stock": 950}


def test_the_reports_compare_the_steps_and_mark_what_does_not_fit(tmp_path):
    timed = {
        "fusedjax": {"ms": 100, "gib": 2},
        "stock": None,
        "transformers": {"ms": 110, "gib": 3},
    }
    table = report.steps_table(MACHINE | {"timed": {"Llama, SFT": timed}})
    assert "| 100 ms, 2.0 GiB | Does not fit | 110 ms, 3.0 GiB; 1.10x |" in table

    points = [[1024, timed | {"stock": timed["fusedjax"]}], [4096, timed]]
    most = {"fusedjax": 9000, "stock": 2000}
    scaling = MACHINE | {"tokens": points, "vocab": points, "most_tokens": most}
    assert report.scaling_text(scaling).endswith(
        "9,000 tokens, which is 4.5 times stock Flax's 2,000."
    )
    report.plot_scaling(scaling, tmp_path / "plot.svg")
    assert "4,096" in (tmp_path / "plot.svg").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Liger installs on Linux alone")
def test_the_iteration_runs_in_both_libraries_and_is_reported(monkeypatch):
    monkeypatch.setattr(problems, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(iteration, "_COPIED_BYTES", 2**12)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    job = problems.Iteration(problems.QWEN3 | sizes | heads, 2, 2, 6, 10)
    peer = importlib.import_module("benchmarks.jobs.with_torch").iteration(job, "cpu")
    results = {
        "device": "card",
        "versions": {},
        "bandwidth": iteration.bandwidth(),
        "steps": {"LoRA": iteration.step(job, {"top_k": 5}, has_lora=True)},
        "queues": {"Queue": iteration.queue(job, 2, 40)},
        "whole": {"fusedjax": iteration.whole(job, 1), "transformers": peer},
    }
    weights = 64 * 16 + 16 * (2 * 32 + 2 * 16 + 3 * 8) + 3 * 16 + 2 * 16
    assert results["steps"]["LoRA"]["bytes"] == 2 * (weights + 2 * 16 * (2 * 6 + 4 * 5))
    assert results["whole"]["fusedjax"]["most_gap"] < 0.01
    assert all(
        f"\n| {x} | " in iteration_report.tables(results) for x in ("LoRA", "Queue", "fusedjax")
    )
    assert "times as fast as transformers" in iteration_report.headline(results)[1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Liger installs on Linux alone")
def test_experts_agree_with_pytorchs_and_are_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(problems, "_LEAST_SECONDS", 0)
    experts, with_torch = (
        importlib.import_module(f"benchmarks.{name}") for name in ("ops.experts", "jobs.with_torch")
    )
    sizes = {"num_hidden_layers": 1, "num_experts": 8, "moe_intermediate_size": 16, "head_dim": 8}
    problem = Problem(problems.QWEN3_MOE | SMALL | sizes, "SFT", (2, 16))
    outcomes = with_flax.measure(problem, tmp_path)
    outcomes["transformers"] = with_torch.measure(problem, tmp_path, "cpu")

    def timed(found):
        return {each.name: each.figures | {"ms": ms} for ms, each in enumerate(found, 1)}

    small = experts.Sizes(8, 16, 32, 4, 20)
    text = experts_report.tables(MACHINE | {
        "timed": {"small": timed(experts.contenders(small))},
        "few": timed(experts.few_tokens(small, (1,), copied=4 * 6 * 16 * 32 // 8)),
        "step": runs.compared(problem, outcomes),
    })  # fmt: skip
    assert "| fusedjax | 2.00 ms; 2.00x;" in text
    assert "| 1 | 2000 µs | 50% |" in text


@pytest.mark.slow
def test_the_steps_of_a_large_model_run_and_are_reported():
    job = problems.FineTuning(LLAMA | {"hidden_size": 64}, (2, 8), "nf4", "offload")
    jobs = {"QLoRA": job, "Whole": job._replace(quantize=None, has_lora=False)}
    timed = {name: fine_tuning.measure(each) for name, each in jobs.items()}
    assert 0 < timed["QLoRA"]["gib"] != timed["Whole"]["gib"]
    peer = importlib.import_module("benchmarks.jobs.with_torch").lora(job, "cpu")
    table = fine_tuning_report.table(MACHINE | {"timed": timed, "peft": peer})
    assert all(f"| {name}" in table for name in ("QLoRA", "Whole", "LoRA in PEFT"))
