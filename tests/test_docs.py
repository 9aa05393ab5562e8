"""The examples in the docs run as written, and their figures are the measured ones."""

import json
import pathlib
import re

import pytest

from benchmarks import report

ROOT = pathlib.Path(__file__).parent.parent
GUIDES = [f"docs/{name}.md" for name in ("losses", "policy", "preference", "distillation")]
GUIDES += ["docs/layers.md", "docs/flax.md", "docs/parallel.md"]
GUIDES += ["docs/delta_rule.md", "docs/qwen3_5.md"]


@pytest.mark.parametrize("page", ["README.md", *GUIDES])
def test_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    assert 0 < names["loss"] < 20


def test_the_notebook_runs():
    cells = json.loads((ROOT / "notebooks/quickstart.ipynb").read_text("utf-8"))["cells"]
    names = {}
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), names)
    assert names["gap"] < 1e-5
    assert names["mebibytes"] < 128  # The whole logits are 256.


def test_the_benchmark_tables_come_from_the_results_file():
    results = json.loads((ROOT / "benchmarks/results.json").read_text("utf-8"))
    assert report.tables(results) in (ROOT / "docs/benchmarks.md").read_text("utf-8")
