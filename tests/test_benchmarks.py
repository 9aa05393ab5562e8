"""The benchmarks, at sizes that any machine runs. Nothing here judges speed."""

import importlib
import json
import pathlib
import re
import sys

import jax.numpy as jnp
import pytest
import torch

from benchmarks.harness import measure
from benchmarks.harness.pytorch import checked
from benchmarks.harness.workloads import Shape
from benchmarks.jobs import prefixes
from benchmarks.ops import mesh, mlp, small_heads
from benchmarks.results import (
    attention_report,
    delta_report,
    layer_report,
    mlp_report,
    readme,
    report,
)
from tests.models.helpers import TINY

ROOT = pathlib.Path(__file__).parent.parent


@pytest.fixture
def results():
    return json.loads((ROOT / "benchmarks/results/results.json").read_text("utf-8"))


def test_the_figures_in_the_readme_come_from_the_results_file(results):
    for (start, end), write in ((report.JOBS, readme.jobs), (report.MEASURED, readme.summary)):
        is_in_step = f"{start}\n{write(results)}\n{end}" in (ROOT / "README.md").read_text("utf-8")
        assert is_in_step, "Run `python -m benchmarks --report-only`."


def test_the_report_rewrites_both_pages_and_names_the_card_of_each_part(results, tmp_path):
    (tmp_path / "docs").mkdir()
    pages = tmp_path / "README.md", tmp_path / "docs/benchmarks.md"
    for page, blocks in zip(
        pages, ([report.JOBS, report.MEASURED], [report.MEASURED]), strict=True
    ):
        stale = "".join(f"{start}\nStale\n{end}\n" for start, end in blocks)
        page.write_text(f"Before\n{stale}After")
    results["delta"] |= {"device": "other card", "note": "A note."}
    timed = results["delta"]["rule"]["Whole rows"]
    timed["triton"] |= {"ms": 2, "kernel_ms": 1, "gib": 1}
    timed["FLA"] |= {"ms": 6, "kernel_ms": 2, "gib": 4}
    report.write(results, tmp_path / "docs")

    front, full = (page.read_text("utf-8") for page in pages)
    for text in (front, full):
        assert text.startswith("Before\n")
        assert text.endswith("\nAfter")
        assert "Stale" not in text
        assert text.count("other card") == 1
    assert "it is 2.0 times as fast, in 75% less memory | other card |" in front
    assert "## The gated delta rule\n\nMeasured on one other card" in full
    assert "A note." in full


def test_the_peers_in_cute_are_reported_only_if_they_ran(results):
    for shape in results["shapes"]:
        errors = {"hidden_error": 1e-3, "kernel_error": 2e-3}
        shape["timed"]["floor"]["ms"] = 10
        shape["timed"]["QuACK"] = shape["trained"]["QuACK"] = {"ms": 11, "gib": 3, **errors}
        shape["timed"]["Liger CuTe"] = {"ms": 15, "gib": 0.25}
    text = report.tables(results)
    assert "| QuACK | 11.0 ms, 3.00 GiB |" in text
    assert "| QuACK, spread 3 | 1.00e-03, 2.00e-03 |" in text
    assert "for a tied table | 1.50x, 0.25 GiB |" in text

    for shape in results["shapes"]:
        del shape["timed"]["QuACK"], shape["timed"]["Liger CuTe"]
    assert not re.search("QuACK|CuTe", report.tables(results))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Liger installs on Linux alone")
def test_every_contender_agrees_and_is_reported(monkeypatch, quick_cpu_compilation):
    post_training = importlib.import_module("benchmarks.ops.post_training")
    monkeypatch.setattr(measure, "_ROUNDS", 1)
    monkeypatch.setattr(measure, "_SECONDS_A_TURN", 0.01)
    monkeypatch.setattr(post_training, "_REFERENCE_ROWS", 24)
    head = Shape(features=256, vocab=400, tokens=64)
    timed = post_training.measure(post_training.Sizes(head, 512, length=8, long_length=32))
    for name in ("GRPO", "DPO", "JSD"):
        assert timed[f"Liger {name}"]["kernel_error"] < 0.05

    timed["floor"]["ms"], timed["GRPO"]["ms"], timed["GSPO"]["ms"] = 100, 115, 115
    results = {"device": "card", "versions": {}, "timed": timed, **head._asdict()}
    table = report.post_training_table(results)
    assert "| GRPO | 115.0 ms | 1.15 |" in table
    assert "| GSPO | 115.0 ms | 1.15 |" in table


@pytest.mark.wide
@pytest.mark.skipif(sys.platform != "linux", reason="Liger installs on Linux alone")
@pytest.mark.parametrize(
    ("name", "shape"), [("rope", (1, 4, 4, 16)), ("group_norm, channels first", (1, 64, 16))]
)
def test_the_stock_layers_that_flax_lacks_are_right(name, shape, quick_cpu_compilation):
    layers = importlib.import_module("benchmarks.ops.layers")
    contenders = layers.contenders(layers.CASES[name]._replace(has_liger=False), shape)
    assert [each.name for each in contenders if each.figures["error"] < 6e-3] == [*layers.LIBRARIES]


def test_a_call_on_a_mesh_is_compared_with_the_plain_one(monkeypatch, quick_cpu_compilation):
    monkeypatch.setattr(measure, "_ROUNDS", 1)
    monkeypatch.setattr(measure, "_SECONDS_A_TURN", 0.01)
    timed = mesh.measure(Shape(features=16, vocab=40, tokens=8))
    for figures, milliseconds in zip(
        timed["`linear_log_probs`"].values(), (10, 10.2, 11), strict=True
    ):
        figures["ms"] = milliseconds
    table = report.mesh_table({"device": "card", "versions": {}, "name": "small", "timed": timed})
    assert "| Auto, FSDP | 10.2 ms | 1.02 |" in table
    assert "| Explicit, vocabulary | 11.0 ms | 1.10 |" in table


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Liger installs on Linux alone")
def test_the_delta_rule_is_checked_and_compared_with_fla(monkeypatch, quick_cpu_compilation):
    delta = importlib.import_module("benchmarks.ops.delta")
    rule, conv = (
        {each.name: each.figures | {"ms": 2.0, "first_call_s": 31} for each in contenders}
        for contenders in (
            delta.rule_contenders((1, 16, 2, 8), 3, False),
            delta.conv_contenders((1, 9, 4)),
        )
    )
    assert all(0 < each["error"] < 2e-2 for each in (*rule.values(), *conv.values()))
    rule["FLA"], conv["swiglu"] = rule["triton"] | {"ms": 1.0}, conv["xla"] | {"ms": 1.0}
    results = {"device": "card", "versions": {}, "rule": {"Packed": rule}, "conv": conv}
    table = delta_report.tables(results)
    assert "| Packed | Our kernels | 2.00 ms | 0.00 GiB |" in table
    assert "| 31.0 s |" in table
    assert "| Our kernels | 2.00 ms | 50% |" in table
    assert "| Wall time | Memory |" in table

    # The profiler sees kernels only on a GPU.
    monkeypatch.setattr(delta, "race", lambda _: rule)
    monkeypatch.setattr(delta, "race_on_device", lambda _: {name: {"ms": 0.5} for name in rule})
    table = delta_report.tables(results | {"rule": {"Packed": delta._wall_and_kernel_times([])}})
    assert "| Wall time | In kernels | Memory |" in table
    assert "| Packed | FLA | 1.00 ms | 0.50 ms |" in table


@pytest.mark.skipif(sys.platform != "linux", reason="Liger installs on Linux alone")
@pytest.mark.wide
@pytest.mark.parametrize("kind", ["whole rows", "trees", "sinks"])
def test_every_attention_agrees_and_is_reported(quick_cpu_compilation, kind):
    attention = importlib.import_module("benchmarks.ops.attention")
    found = attention.contenders(kind, (1, 70, 4, 16), has_flex=False)
    timed = {each.name: each.figures | {"ms": ms} for ms, each in enumerate(found, 1)}
    assert all(0 < each["error"] < 2e-2 for each in timed.values())
    timed |= {"cuDNN" if kind == "whole rows" else "FlexAttention": {"ms": 4 / 3}}
    results = {"device": "card", "versions": {}, "timed": {"small": timed}, "defaults": {}}
    assert re.search(
        r"1.00 ms\*\* \| 2.00 ms .* \| 0.75 \|", attention_report.attention_tables(results)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GRPO", "DPO", "SFT, half padding"])
def test_packed_gradients_agree_and_are_reported(quick_cpu_compilation, name):
    job = prefixes.JOBS[name]
    rows = *job.rows[:2], job.rows[2] // 256, job.rows[3] // 256
    job = job._replace(settings=TINY, rows=rows, packed=(job.packed[0], job.packed[1] // 256))
    found = prefixes.contenders(job)
    timed = {each.name: each.figures | {"ms": ms} for ms, each in zip((3, 2), found, strict=True)}
    results = {"device": "card", "versions": {}, "timed": {name: timed}, "pack": [[128, 2]]}
    assert "| 1.50x |" in attention_report.prefix_table(results)


def test_a_small_head_is_compared_with_the_best_of_xla(quick_cpu_compilation):
    names = [each.name for each in small_heads.contenders(Shape(features=9, vocab=41, tokens=8))]
    timed = {name: {"ms": ms} for name, ms in zip(names, (0.5, 1.1, 3, 1, 2), strict=True)}
    table = report.small_table({"device": "card", "versions": {}, "timed": {"small": timed}})
    assert "| 0.50 ms; 0.50x | 1.10 ms; 1.10x | 3.00 ms |" in table


def test_a_layers_default_is_compared_with_the_best_of_xla():
    def case(name, default, *milliseconds):
        names = ("triton", "xla", "stock", "stock, checkpointed", "Liger")
        timed = {name: {"ms": ms} for name, ms in zip(names, milliseconds, strict=True)}
        sizes = {"size": "large", "shape": [4], "bytes": 4e9}
        return {"name": name, "default": default, "timed": timed, **sizes}

    cases = [case("fast", "triton", 1, 4, 4, 2, 4), case("slow", "xla", 1, 2, 1, 4, 2)]
    table = layer_report.tables({"device": "card", "versions": {}, "cases": cases, "steps": {}})
    assert "| 0.50 | 0.25 | 100% |" in table
    assert "| 2.00 | 1.00 | 50% |" in table


@pytest.mark.parametrize("wrong", [1.02, jnp.nan])
def test_a_wrong_gradient_stops_the_run(wrong):
    contender = measure.Contender("ours", lambda: (jnp.ones(()), jnp.full(3, wrong)), {})
    with pytest.raises(SystemExit, match="ours, hidden_error"):
        checked(contender, (torch.ones(()), torch.ones(3)))


@pytest.mark.slow
def test_every_mlp_agrees_and_is_reported(quick_cpu_compilation):
    found = mlp.contenders(48, 32, 64)
    timed = {each.name: {"ms": 1.0, **each.figures} for each in found}
    assert timed["`gated_mlp`"]["error"] < 0.02 < timed["In float8"]["error"]
    table = mlp_report.table({"device": "card", "versions": {}, "timed": {"small": timed}})
    assert all(f"| {name} |" in table for name in ("The nine matmuls alone", "XLA"))
