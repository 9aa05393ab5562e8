"""The docs' examples run, their links lead somewhere, and their reference is complete."""

import ast
import json
import pathlib
import re
import shlex
import sys
import textwrap
import types

import pytest

import fusedjax
import torch_ref
from benchmarks.results import report
from docs import exports
from fusedjax.demo._harness import command_line
from tests.ops import test_cases
from tests.smollm2 import SMOLLM2, why_unavailable

ROOT = pathlib.Path(__file__).parent.parent
PAGES = ["README.md", *sorted(p.relative_to(ROOT).as_posix() for p in ROOT.glob("docs/**/*.md"))]
NEW_OP = "docs/new_op.md"
# The first has a test of its own below. tests/models and tests/integrations run the others.
RUN_ELSEWHERE = (NEW_OP, "docs/new_family.md", "docs/tunix.md")
FENCE = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def read(page):
    return (ROOT / page).read_text("utf-8")


def examples(page):
    """Yields each Python block, moved down to its line so that a traceback points at the page."""
    text = read(page)
    for block in FENCE.finditer(text):
        if block[1].startswith("py"):
            yield "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])


def run(page, source, names):
    # Triton reads a kernel's source from the file that this names.
    exec(compile(source, str(ROOT / page), "exec"), names)


@pytest.mark.wide(2)
@pytest.mark.usefixtures("quick_cpu_compilation")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(examples(page)) and page not in RUN_ELSEWHERE]
)
def test_examples_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names, sources = {"__name__": "__main__"}, list(examples(page))
    runnable = [source for source in sources if SMOLLM2 not in source or not why_unavailable()]
    for source in runnable:
        run(page, source, names)
    assert 0 < names.get("loss", 1) < 20
    if runnable != sources:
        pytest.skip(f"{SMOLLM2} is neither cached nor reachable. The other examples ran.")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("implementation", ["xla", "triton"])
def test_the_new_op_passes_its_test(implementation, dtype, name_implementation, monkeypatch):
    """Each block becomes the module that its first line names."""
    modules = []
    for source in examples(NEW_OP):
        path = re.match(r"\s*# (\S+)\.py\n", source)[1]
        module = types.ModuleType(path.removesuffix("/__init__").replace("/", "."))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        run(NEW_OP, source, vars(module))
        modules.append(module)
    _, _, op, reference, cases = modules
    monkeypatch.setattr(fusedjax, "squared_relu", op.squared_relu, raising=False)
    monkeypatch.setattr(torch_ref, "squared_relu", reference.squared_relu, raising=False)
    (case,) = cases.CASES
    test_cases.test_values_and_gradients(name_implementation(implementation), case, dtype)


def test_the_demo_takes_the_options_in_its_commands():
    """tests/demo runs the loops themselves, for fewer steps."""
    text = read("docs/demo.md")
    text = text.replace("$options", re.search(r'^options="(.*)"$', text, re.MULTILINE)[1])
    commands = re.findall(r"^python -m fusedjax\.demo([^&\n]*)", text, re.MULTILINE)
    assert commands
    for command in commands:
        command_line._parser().parse_args(shlex.split(command))


def public_names():
    """Reads the subpackages' `__all__` from the source, since Tunix cannot be imported here."""
    yield from ("fusedjax", *(f"fusedjax.{name}" for name in fusedjax.__all__))
    for path in {*ROOT.glob("fusedjax/*.py"), *ROOT.glob("fusedjax/**/__init__.py")}:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        listed = re.search(r"^__all__ = (\[.*?\])", read(path), re.DOTALL | re.MULTILINE)
        if listed and "._" not in module:
            yield module
            yield from (f"{module}.{name}" for name in ast.literal_eval(listed[1]))


def test_the_reference_has_each_public_name_once_and_no_other():
    text = "\n".join(exports.on_page_markdown(read(page)) for page in PAGES)
    listed = re.findall(r"^::: (\S+)", text, re.MULTILINE)
    assert "fusedjax.integrations.tunix.head_of" in listed
    assert sorted(listed) == sorted(set(public_names()))


def test_a_star_import_gives_what_type_checkers_see():
    names = {}
    exec("from fusedjax import *", names)
    exported = re.findall(r"(\w+) as \1\b", read("fusedjax/__init__.py"))
    assert set(names) - {"__builtins__"} == set(exported)


def anchors(page):
    """Returns those that a git host gives the headings. `make docs` checks the site's."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_work_on_a_git_host(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", read(page)))
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_benchmark_tables_come_from_the_results_file():
    results = json.loads(read("benchmarks/results/results.json"))
    assert report.tables(results) in read("docs/benchmarks.md")
