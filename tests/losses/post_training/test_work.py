"""What the post-training losses compute and hold, read from their programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedjax import objectives
from fusedjax.ops.lm_head.schedule import Schedule
from tests.losses.head.test_work import equations
from tests.losses.post_training.losses import LOSSES
from tests.parity import Api


def shapes(rows, length, features, vocab, dtype):
    each = (
        ((rows, length, features), dtype),
        ((features, vocab), dtype),
        ((rows, length), "int32"),
    )
    return [jax.ShapeDtypeStruct(*shape) for shape in each]


def trace(api, name, length, argnums=(0, 1), **options):
    differentiate = jax.grad(lambda *arrays: LOSSES[name](api, *arrays, **options)[0], argnums)
    return list(equations(jax.make_jaxpr(differentiate)(*shapes(1, length, 16, 400, "bfloat16"))))


@pytest.mark.wide(4)
@pytest.mark.parametrize(
    ("name", "length", "options", "matmuls"),
    [
        ("grpo", 4098, {}, 3),
        ("grpo", 24, {"argnums": 0}, 2),
        ("grpo", 24, {"objective": objectives.grpo(top_entropy_quantile=0.2)}, 4),
        ("gspo", 4096, {}, 3),
        ("gspo", 24, {"objective": objectives.vespo(off_policy_threshold=0.5)}, 3),
        ("gspo", 24, {"chunk_size": 24}, 3),
        ("dpo", 4096, {}, 3),
        ("jsd", 24, {}, 4),
        ("jsd", 24, {"argnums": 0}, 3),
        ("cosine", 24, {}, 4),
    ],
)
def test_only_the_needed_matmuls_run_and_all_in_bfloat16(name, length, options, matmuls):
    program = trace(Api("xla"), name, length, **options)
    dots = [each for each in program if each.primitive.name == "dot_general"]
    assert len(dots) == matmuls
    assert {operand.aval.dtype.name for dot in dots for operand in dot.invars} == {"bfloat16"}


@pytest.mark.parametrize("name", ["gspo", "dpo"])
def test_a_longer_row_does_not_grow_the_chunk(name):
    results = [out.aval for each in trace(Api("xla"), name, 8192) for out in each.outvars]
    assert max(aval.shape[0] for aval in results if aval.shape[1:] == (400,)) <= 4096


@pytest.mark.parametrize("name", LOSSES)
def test_nothing_adds_with_atomics(name):
    scatters = [
        each for each in trace(Api("xla"), name, 24) if "scatter-add" in each.primitive.name
    ]
    assert not [each for each in scatters if not each.params["unique_indices"]]


def test_a_reported_entropy_adds_no_pass_over_the_logits(name_implementation):
    def kernels(**options):
        program = trace(name_implementation("triton"), "gspo", 24, **options)
        launches = ("pure_callback", "triton_kernel_call")
        outputs = [each.outvars for each in program if each.primitive.name in launches]
        return [{out.aval.dtype.name for out in each} for each in outputs]

    assert kernels(return_entropy=True) == kernels()
    assert kernels(objective=objectives.gspo(entropy_coef=0.1)) != kernels()


@pytest.mark.wide
@pytest.mark.parametrize("name", LOSSES)
def test_memory_grows_only_with_the_hidden_states(api, name):
    features, vocab, length = 64, 8192, 32

    def scratch(rows):
        differentiate = jax.grad(lambda *x: LOSSES[name](api, *x, chunk_size=64)[0], (0, 1))
        lowered = jax.jit(differentiate).lower(*shapes(rows, length, features, vocab, "float32"))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(160) - scratch(16) < 4 * 4 * (160 - 16) * length * features


def test_short_sequences_share_a_chunk_and_none_is_split():
    counted = (np.arange(4) < np.array([[4], [1], [0], [2], [3], [1]])).ravel()
    schedule = Schedule.of(jnp.asarray(counted), rows=5, span=4)
    _, positions, is_filled = jax.device_get(schedule.chunks)
    chunks = [row[filled].tolist() for row, filled in zip(positions, is_filled, strict=True)]
    assert chunks == [[0, 1, 2, 3, 4], [12, 13, 16, 17, 18], [20], [], [], []]
    assert schedule.is_active.tolist() == [True] * 3 + [False] * 3
