"""Compiles every kernel for each generation of card, on a machine that needs none.

Run with `make lower`: this takes Python 3.12 and jax-triton, and the interpreter must be off.
"""

import functools
import pathlib
import re
import threading
from concurrent import futures

import jax
import jax.numpy as jnp
import pytest
from jax_triton import triton_lib

import fusedjax
from fusedjax import objectives
from fusedjax._runtime import hardware, precompile
from fusedjax._self_check import comparison
from fusedjax._self_check.discovery import CASES, HARD_SIZES
from fusedjax.losses.cases import every_loss
from fusedjax.ops._case import CARDS
from tests.losses.head.transformations import TRANSFORMS, data_mesh
from tests.losses.post_training.losses import LOSSES
from tests.parallel.meshes import LAYOUTS, Layout, program

# The most that one block may ask for, from the CUDA programming guide.
SHARED_MEMORY_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227}
OPS = pathlib.Path(fusedjax.__file__).parent / "ops"
# LLVM writes `poison` for a value that it has proved undefined, such as a quotient by zero.
UNDEFINED_ACCESS = re.compile(r"^.*(cp\.async|(ld|st)\.global).*\b(poison|undef)\b", re.MULTILINE)
TRITON = {"implementation": "triton"}


def lower(capability, function, *shapes):
    return lower_traced(capability, function, *(jax.ShapeDtypeStruct(*each) for each in shapes))


def lower_traced(capability, function, *arguments):
    with hardware.assume(hardware.Gpu(capability, 100)):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))


def lower_case(capability, case, dtype):
    """Lowers both passes, with the constants traced too."""

    def both_passes(inputs, constants):
        lib = comparison.Library("triton")
        if not case.has_gradients:
            return case.run(lib, **inputs, **constants)
        outputs, pull_back = jax.vjp(lambda each: case.run(lib, **each, **constants), inputs)
        return outputs, pull_back(outputs)

    return lower_traced(capability, both_passes, case.shapes(dtype), dict(case.constants))


def kernels_of(*ops):
    sources = (source.read_text() for op in ops for source in OPS.glob(f"{op}/kernel*.py"))
    return set(re.findall(r"^def (_\w+_kernel)\(", "".join(sources), re.MULTILINE))


def unused_in(dtype):
    return {"_delta_repair_kernel"} if jnp.dtype(dtype) == jnp.float32 else set()


def assert_sound(kernels, capability, assemble):
    for kernel in kernels:
        assert kernel.shared_mem_bytes <= 1024 * SHARED_MEMORY_KIB[capability], kernel.name
        assert not UNDEFINED_ACCESS.search(kernel.llir), kernel.name
        assert "Performance Loss" not in assemble(kernel.binary), kernel.name


@pytest.mark.parametrize(
    ("folder", "size", "capability"),
    [
        pytest.param(
            *(folder, size, card),
            id=f"{folder}-{number}-{size.dtype}-{card}",
            marks=() if (number, card) == (0, 90) else pytest.mark.slow,
        )
        for folder, sizes in HARD_SIZES.items()
        for number, size in enumerate(sizes)
        for card in size.cards
    ],
)
def test_every_kernel_compiles_and_fits(folder, size, capability, compiled, assemble):
    for case in size.cases:
        lower_case(capability, case, size.dtype)
    expected = kernels_of(folder, *size.builds_on) - unused_in(size.dtype)
    assert {kernel.name for kernel in compiled} >= expected >= set(size.pipelined)
    assert all("cp.async" in each.binary for each in compiled if each.name in size.pipelined)
    assert_sound(compiled, capability, assemble)


def test_other_threads_compile_the_later_kernels_and_none_twice(monkeypatch):
    names, compile_kernel, last_has_begun = [], triton_lib.compile_ttir_inplace, threading.Event()

    def record(*arguments):
        is_main = threading.current_thread() is threading.main_thread()
        last_has_begun.wait(20) if is_main else last_has_begun.set()
        kernel = compile_kernel(*arguments)
        names.append((kernel.name, is_main))
        return kernel

    def run(x, weights, first, second):
        x = fusedjax.rms_norm(x, None, **TRITON)
        return fusedjax.lora_matmul(x, weights, first, second, **TRITON)

    shapes = [(each, "bfloat16") for each in ((312, 136), (136, 264), (136, 16), (16, 264))]
    monkeypatch.setattr(triton_lib, "compile_ttir_inplace", record)
    with futures.ThreadPoolExecutor(2) as threads:
        monkeypatch.setattr(precompile, "_threads", lambda: threads)
        lower(90, run, *shapes)
    assert sorted(names) == [("_row_norm_kernel", True), *2 * [("_sum_of_products_kernel", False)]]


def test_a_kernel_that_fails_in_another_thread_raises_where_it_is_lowered(monkeypatch):
    compile_kernel = triton_lib.compile_ttir_inplace

    def refuse_the_gate(ttir, *others):
        if "_gated_kernel" in str(ttir):
            raise RuntimeError("refused")
        return compile_kernel(ttir, *others)

    def run(x):
        return fusedjax.swiglu(fusedjax.rms_norm(x, None, **TRITON), x, **TRITON)

    monkeypatch.setattr(triton_lib, "compile_ttir_inplace", refuse_the_gate)
    with futures.ThreadPoolExecutor(1) as threads:
        monkeypatch.setattr(precompile, "_threads", lambda: threads)
        with pytest.raises(RuntimeError, match="refused"):
            lower(90, run, ((313, 137), "bfloat16"))


def test_every_kernel_has_a_hard_size():
    ops = [(folder, *size.builds_on) for folder, sizes in HARD_SIZES.items() for size in sizes]
    assert kernels_of(*set().union(*ops)) == kernels_of("*")


@pytest.mark.parametrize(
    ("capability", "head_dim", "dtype", "takes_kernels"),
    [
        (90, 16, "bfloat16", True),
        (80, 16, "float16", True),
        (75, 16, "float16", False),
        (90, 16, "float32", False),
        (90, 520, "bfloat16", False),
    ],
)
def test_attention_s_default(capability, head_dim, dtype, takes_kernels):
    def run(query, key, ids):
        return fusedjax.attention(query, key, key, segment_ids=ids, axes=fusedjax.Axes())

    shapes = *2 * [((1, 9, 1, head_dim), dtype)], ((1, 9), "int32")
    lowered = lower(capability, run, *shapes)
    assert ("triton_kernel_call" in lowered.as_text()) == takes_kernels


@pytest.mark.wide
@pytest.mark.parametrize("capability", CARDS)
@pytest.mark.parametrize("make", [objectives.forward_kl, objectives.reverse_kl, objectives.tvd])
def test_every_other_divergence_compiles(capability, make, compiled, assemble):
    def loss(student, teacher):
        return fusedjax.distillation_loss(student, teacher, None, make(), **TRITON)[0]

    lower(capability, jax.grad(loss), *2 * [((512, 151_936), jnp.bfloat16)])
    assert "_divergence_gradient_kernel" in {kernel.name for kernel in compiled}
    assert_sound(compiled, capability, assemble)


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        pytest.param(75, "float32", marks=pytest.mark.slow),
        (90, "bfloat16"),
        pytest.param(100, "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_the_self_check_fits_in_a_card_s_default_dtype(capability, dtype, compiled, assemble):
    for case in CASES.values():
        both_passes = functools.partial(comparison.both_passes, case, "triton")
        lower_traced(capability, both_passes, case.shapes(dtype))
    assert {kernel.name for kernel in compiled} == kernels_of("*") - unused_in(dtype)
    assert_sound(compiled, capability, assemble)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["grpo", "gspo", "dpo", "jsd"])
def test_post_training_takes_the_kernels_by_default(name, compiled, assemble):
    differentiate = jax.grad(lambda *arrays: LOSSES[name](fusedjax, *arrays)[0], (0, 1))
    shapes = ((8, 2048, 2048), "bfloat16"), ((2048, 128_256), "bfloat16"), ((8, 2048), "int32")
    assert "triton_kernel_call" in lower(90, differentiate, *shapes).as_text()
    assert_sound(compiled, 90, assemble)


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("rows", "features", "vocab"), [(3, 1, 200), (111, 45, 531), (48, 16, 50)])
def test_loads_for_the_tile_after_the_last_are_defined(dtype, rows, features, vocab, compiled):
    """The pipeliner works out that tile's addresses ahead of time, and only then masks them."""
    lower_case(90, every_loss(rows, features, vocab), dtype)
    assert compiled
    assert not [kernel.name for kernel in compiled if UNDEFINED_ACCESS.search(kernel.llir)]


class AbsentDevices(Layout):
    def mesh(self, way):
        names, sizes = zip(*self.sizes, strict=True)
        return jax.sharding.AbstractMesh(sizes, names, super().mesh(way).axis_types)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("capability", "way", "vocab_size"),
    [(90, "explicit", 151_665), (90, "auto", None), (80, "manual", 151_665)],
)
def test_the_sharded_path_lowers_for_eight_gpus(capability, way, vocab_size, compiled, assemble):
    def loss(axes, hidden, kernel, labels):
        head = fusedjax.Head(kernel, vocab_size=vocab_size, axes=axes)
        hidden = fusedjax.rms_norm(hidden, None, axes=axes)
        rest = (fusedjax.Teacher(hidden, head), labels, objectives.jsd())
        return (
            fusedjax.linear_cross_entropy(hidden, head, labels)
            + fusedjax.linear_cross_entropy(hidden, head, labels, label_smoothing=0.1)
            + fusedjax.linear_distillation_loss(hidden, head, *rest)[0],
            fusedjax.linear_log_probs(hidden, head, labels),
        )

    # Each case has its own number of tokens, and so its own kernels.
    where, length = AbsentDevices(**vars(LAYOUTS["all"])), 128 * (capability + len(way))
    letters = {"hidden": "bs.", "kernel": "fv", "labels": "bs"}
    shapes = ((2, length, 2048), "bfloat16"), ((2048, 151_936), "float32"), ((2, length), "int32")
    mesh = where.mesh(way)
    hidden, kernel, labels = (
        jax.ShapeDtypeStruct(*shape, sharding=jax.NamedSharding(mesh, where.spec(spec)))
        for shape, spec in zip(shapes, letters.values(), strict=True)
    )

    def total(*arrays):
        outputs = program(loss, way, where, letters, ("", "bs"))(
            dict(zip(letters, arrays, strict=True))
        )
        return outputs[0] + outputs[1].sum()

    with hardware.assume(hardware.Gpu(capability, 100)):
        traced = jax.jit(jax.value_and_grad(total, (0, 1))).trace(hidden, kernel, labels)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mhlo.num_partitions = 8" in text
    names = {"_head_statistics_kernel", "_head_logits_kernel", "_head_gradient_kernel"}
    assert names < {kernel.name for kernel in compiled}
    assert any("norm" in kernel.name for kernel in compiled)
    assert_sound(compiled, capability, assemble)


def delta_net(axes, x, gate, segment_ids):
    options = {"segment_ids": segment_ids, "axes": axes}
    y, _ = fusedjax.causal_conv1d(x, jnp.ones((4, 1, 1)).repeat(x.shape[-1], 2), **options)
    y = y.reshape(*gate.shape, -1)
    return fusedjax.gated_delta_rule(y, y, y, gate, gate, **options)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("way", "length"), [("explicit", 256), ("auto", 384)])
def test_the_delta_rule_lowers_for_eight_gpus(way, length, compiled):
    where = AbsentDevices(**vars(LAYOUTS["all"]))
    mesh, letters = where.mesh(way), {"x": "bsh", "gate": "bsh", "segment_ids": "bs"}
    shapes = ((2, length, 512), "bfloat16"), ((2, length, 8), "float32"), ((2, length), "int32")
    arrays = (
        jax.ShapeDtypeStruct(*shape, sharding=jax.NamedSharding(mesh, where.spec(spec)))
        for shape, spec in zip(shapes, letters.values(), strict=True)
    )
    run = program(delta_net, way, where, letters, "bsh.")
    total = jax.value_and_grad(lambda *each: run(dict(zip(letters, each, strict=True))).sum())
    with hardware.assume(hardware.Gpu(90, 100)):
        text = jax.jit(total).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert "mhlo.num_partitions = 8" in text
    expected = kernels_of("delta_rule", "causal_conv") - {"_delta_recurrent_kernel"}
    assert {kernel.name for kernel in compiled} == expected


@pytest.mark.parametrize(
    ("dtype", "key_dim", "takes_kernels"),
    [
        ("bfloat16", 16, True),
        ("bfloat16", 257, False),
        ("float16", 16, False),
        ("float32", 16, False),
    ],
)
def test_the_delta_rule_s_default(dtype, key_dim, takes_kernels):
    def run(key, gate):
        return fusedjax.gated_delta_rule(key, key, key, gate, gate, axes=fusedjax.Axes())

    lowered = lower(90, run, ((1, 1, key_dim), dtype), ((1, 1), "float32"))
    assert ("triton_kernel_call" in lowered.as_text()) == takes_kernels


@pytest.mark.parametrize("width", [2, 9])
def test_the_convolution_s_default(width):
    run = functools.partial(fusedjax.causal_conv1d, axes=fusedjax.Axes())
    lowered = lower(90, run, ((3, 5), "bfloat16"), ((width, 1, 5), "float32"))
    assert ("triton_kernel_call" in lowered.as_text()) == (width <= 8)


@pytest.mark.wide(2)
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("implementation", [None, "triton"])
def test_the_real_launch_lowers_under_transformations(transform, implementation):
    def loss(hidden, kernel, labels):
        options = {"implementation": implementation}
        per_token = fusedjax.linear_log_probs(hidden, kernel, labels, **options)
        distilled, _ = LOSSES["jsd"](fusedjax, hidden, kernel, labels, **options)
        mean = fusedjax.linear_cross_entropy(hidden, kernel, labels, **options)
        return mean + per_token.sum() + distilled

    shapes = ((4, 12, 16), jnp.bfloat16), ((16, 50), jnp.bfloat16), ((4, 12), "int32")
    assert "triton_kernel_call" in lower(90, functools.partial(transform, loss), *shapes).as_text()


@pytest.mark.parametrize(
    ("layer", "takes_kernels"),
    [
        (lambda x: fusedjax.swiglu(x, x), True),
        (lambda x: fusedjax.add_rms_norm(x, x, x[0, 0, 0])[0], True),
        (lambda x: fusedjax.group_norm(x, None, None, num_groups=4, channel_axis=1), True),
        (lambda x: fusedjax.rope(x, jnp.arange(x.shape[1])), False),
    ],
)
def test_a_layer_s_default_lowers_with_its_second_derivative(layer, takes_kernels):
    def penalty(x):
        return jnp.square(jax.grad(lambda x: jnp.sin(layer(x)).sum())(x)).sum()

    specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
    per_shard = jax.shard_map(jax.grad(penalty), mesh=data_mesh(), **specs)
    lowered = lower(90, per_shard, ((128, 32, 32, 128), jnp.bfloat16))
    assert ("triton_kernel_call" in lowered.as_text()) == takes_kernels
