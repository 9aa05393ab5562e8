"""Runs every benchmark on this machine's GPU, and rewrites the figures in the docs and README."""

import argparse
import importlib.metadata
import json
import os
import pathlib

from benchmarks.jobs import runs
from benchmarks.results import report
from benchmarks.results.markdown import Results

_PACKAGES = ("jax", "jax-triton", "triton", "torch", "liger-kernel", "cut-cross-entropy")
_ROOT = pathlib.Path(__file__).parent.parent
_RESULTS = _ROOT / "benchmarks/results/results.json"


def main() -> None:
    """Reads the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--results", type=pathlib.Path, default=_RESULTS)
    parser.add_argument("--docs", type=pathlib.Path, default=_ROOT / "docs")
    parser.add_argument("--only", choices=_PARTS, nargs="+", help="keep the other parts' figures")
    parser.add_argument("--report-only", action="store_true", help="reuse the results file")
    arguments = parser.parse_args()
    path = arguments.results
    results = json.loads((path if path.exists() else _RESULTS).read_text())
    if not arguments.report_only:
        machine = _set_up()
        for part in sorted(arguments.only or _PARTS, key=[*_PARTS].index):
            results |= _PARTS[part](machine)
            path.write_text(json.dumps(results, indent=1) + "\n")
    print(report.write(results, arguments.docs))


def _set_up() -> Results:
    """Returns the card and the versions that the figures will be from."""
    # JAX and PyTorch share the card, and a compilation cache would hide the first call's cost.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    import jax.numpy as jnp
    from jax import devices

    from fusedjax._runtime.implementation import choose

    choice = choose(None, jnp.bfloat16)
    if choice.name != "triton":
        raise SystemExit(f"The benchmarks need the Triton kernels, but {choice.reason}.")
    return {
        "device": devices()[0].device_kind,
        "versions": {name: importlib.metadata.version(name) for name in _PACKAGES},
    }


def _measure_head(machine: Results) -> Results:
    from benchmarks.harness import workloads
    from benchmarks.ops import head

    shapes = []
    for shape in workloads.SHAPES:
        print(f"Measuring {shape}", flush=True)
        figures = {"timed": head.linear_losses(shape), "trained": head.accuracy_when_trained(shape)}
        shapes.append({"name": str(shape), **shape._asdict(), **figures})
        print({name: round(each["ms"], 2) for name, each in figures["timed"].items()}, flush=True)
    middle = workloads.SHAPES[1]
    return machine | {
        "shapes": shapes,
        "settings": {"name": str(middle), "timed": head.other_settings(middle)},
        "logits": {
            "name": "{:,} x {:,}".format(*workloads.LOGITS_SHAPE),
            "timed": head.from_logits(workloads.LOGITS_SHAPE),
        },
    }


def _measure_post_training(machine: Results) -> Results:
    from benchmarks.ops import post_training

    sizes = post_training.Sizes()
    print("Measuring the post-training losses", flush=True)
    figures = {**sizes.head._asdict(), "timed": post_training.measure(sizes)}
    return {"post_training": machine | figures}


def _measure_layers(machine: Results) -> Results:
    from benchmarks.ops import layer_steps, layers

    print("Measuring the layers", flush=True)
    return {"layers": machine | {"cases": layers.measure(), "steps": layer_steps.measure()}}


def _measure_mlp(machine: Results) -> Results:
    from benchmarks.ops import mlp

    print("Measuring a gated MLP, and float8", flush=True)
    return {"mlp": machine | {"timed": mlp.measure()}}


def _measure_delta(machine: Results) -> Results:
    from benchmarks.ops import delta

    print("Measuring the gated delta rule. FLA tunes itself for minutes.", flush=True)
    return {"delta": _with_versions(machine, "fla-core") | delta.measure()}


def _measure_attention(machine: Results) -> Results:
    from benchmarks.ops import attention

    print("Measuring attention", flush=True)
    return {"attention": machine | {"timed": attention.measure(), "defaults": attention.defaults()}}


def _measure_prefixes(machine: Results) -> Results:
    from benchmarks.jobs import prefixes

    print("Measuring shared prefixes", flush=True)
    return {"prefixes": machine | prefixes.measure()}


def _measure_steps(machine: Results) -> Results:
    print("Measuring whole training steps. FLA tunes itself for minutes.", flush=True)
    return {"steps": _with_versions(machine, "fla-core", "transformers") | runs.steps()}


def _measure_families(machine: Results) -> Results:
    print("Measuring the steps of Gemma 3 and gpt-oss", flush=True)
    return {"families": _with_versions(machine, "transformers") | runs.families()}


def _measure_iteration(machine: Results) -> Results:
    print("Measuring sampling, and a GRPO iteration", flush=True)
    return {"iteration": _with_versions(machine, "transformers") | runs.iteration()}


def _measure_experts(machine: Results) -> Results:
    from benchmarks.ops import experts

    print("Measuring experts", flush=True)
    step = {"step": runs.experts_step()}
    return {"experts": _with_versions(machine, "transformers") | step | experts.measure()}


def _measure_fine_tuning(machine: Results) -> Results:
    print("Measuring Llama 8B's steps", flush=True)
    return {"fine_tuning": _with_versions(machine, "peft", "transformers") | runs.fine_tuning()}


def _measure_scaling(machine: Results) -> Results:
    print("Measuring Llama's step against its tokens and vocabulary", flush=True)
    return {"scaling": _with_versions(machine, "transformers") | runs.scaling()}


def _measure_small(machine: Results) -> Results:
    from benchmarks.ops import small_heads

    print("Measuring small and odd heads", flush=True)
    return {"small": machine | {"timed": small_heads.measure()}}


def _with_versions(machine: Results, *packages: str) -> Results:
    added = {name: importlib.metadata.version(name) for name in packages}
    return machine | {"versions": machine["versions"] | added}


def _measure_mesh(machine: Results) -> Results:
    from benchmarks.harness import workloads
    from benchmarks.ops import mesh

    print("Measuring the losses on a mesh", flush=True)
    shape = workloads.SHAPES[1]
    return {"mesh": machine | {"name": str(shape), "timed": mesh.measure(shape)}}


# The first seven need the whole card, of which the others leave much in JAX's pool.
_PARTS = {
    "steps": _measure_steps,
    "families": _measure_families,
    "scaling": _measure_scaling,
    "iteration": _measure_iteration,
    "fine-tuning": _measure_fine_tuning,
    "experts": _measure_experts,
    "prefixes": _measure_prefixes,
    "head": _measure_head,
    "small": _measure_small,
    "post-training": _measure_post_training,
    "layers": _measure_layers,
    "mlp": _measure_mlp,
    "delta": _measure_delta,
    "attention": _measure_attention,
    "mesh": _measure_mesh,
}

if __name__ == "__main__":
    main()
