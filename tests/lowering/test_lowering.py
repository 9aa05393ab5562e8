"""Compiles every kernel for each generation of card, on a machine that needs none.

Run with `make lower`: this takes Python 3.12 and jax-triton, and the interpreter must be off.
"""

import functools
import pathlib
import re
import shutil
import subprocess

import jax
import jax.numpy as jnp
import pytest
from jax_triton import triton_lib

import fusedjax
from fusedjax import objectives
from fusedjax._runtime import hardware
from fusedjax._self_check import comparison
from fusedjax._self_check.cases import CASES
from fusedjax.ops.attention.api import choose_attention, packed_attention
from tests.losses.head.problems import picked_log_softmax
from tests.losses.head.transformations import TRANSFORMS, data_mesh
from tests.losses.post_training.losses import LOSSES
from tests.parallel.meshes import LAYOUTS, Layout, program

# The most that one block may ask for, from the CUDA programming guide.
SHARED_MEMORY_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227}
KERNELS = {
    name
    for source in pathlib.Path(fusedjax.__file__).parent.glob("ops/*/kernel*.py")
    for name in re.findall(r"^def (_\w+_kernel)\(", source.read_text(), re.MULTILINE)
}
LAYER_KERNELS = {name for name in KERNELS if re.search("gated|_norm_|rope", name)}
DELTA_KERNELS = {name for name in KERNELS if re.search("delta|conv", name)}
ATTENTION_KERNELS = {name for name in KERNELS if "attention" in name}
LOSS_KERNELS = KERNELS - LAYER_KERNELS - DELTA_KERNELS - ATTENTION_KERNELS
# LLVM writes `poison` for a value that it has proved undefined, such as a quotient by zero.
UNDEFINED_ACCESS = re.compile(r"^.*(cp\.async|(ld|st)\.global).*\b(poison|undef)\b", re.MULTILINE)
TRITON = {"implementation": "triton"}


@pytest.fixture
def compiled(monkeypatch):
    """Collects what Triton compiles. jax-triton caches kernels, so each test has its own sizes."""
    results, original = [], triton_lib.compile_ttir_inplace

    def record(*arguments):
        results.append(original(*arguments))
        return results[-1]

    monkeypatch.setattr(triton_lib, "compile_ttir_inplace", record)
    return results


def lower(capability, function, *shapes):
    with hardware.assume(hardware.Gpu(capability, 100)):
        traced = jax.jit(function).trace(*(jax.ShapeDtypeStruct(*each) for each in shapes))
        return traced.lower(lowering_platforms=("cuda",))


def assemble(ptx, folder):
    """Returns the assembler's remarks. conftest.py has put the extra's own first on PATH."""
    ptxas = shutil.which("ptxas")
    (folder / "kernel.ptx").write_text(ptx)
    target = re.search(r"^\.target (\w+)", ptx, re.MULTILINE)[1]
    command = [ptxas, f"-arch={target}", "kernel.ptx"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stderr


def every_loss(hidden, weights, labels, is_plain):
    if is_plain:
        head, terms = fusedjax.Head(weights), {}
    else:
        head = fusedjax.Head.tied(weights, weights[:, 0], scale=0.5, softcap=30.0)
        terms = {"label_smoothing": 0.1, "z_loss": 1e-4}
    log_probs, entropy = fusedjax.linear_log_probs(
        hidden, head, labels, return_entropy=True, **TRITON
    )
    return (
        fusedjax.linear_cross_entropy(hidden, head, labels, **terms, **TRITON)
        + (log_probs + entropy).sum()
        + fusedjax.linear_loss(picked_log_softmax, hidden, head, labels, **TRITON)
        + fusedjax.cross_entropy(hidden, labels, softcap=head.softcap, **terms, **TRITON)
        + every_distillation(hidden, weights, labels, head, is_plain)
    )


def every_distillation(hidden, weights, labels, head, is_plain):
    teacher, terms = fusedjax.Teacher(hidden, head), {}
    if not is_plain:  # Other features, a narrower vocabulary and its own dtype.
        teacher = fusedjax.Teacher(hidden[:, ::2].astype(jnp.bfloat16), weights[:50_000, ::2].T)
        terms = {"hard_weight": 0.5, "temperature": 2.0}
    objective = objectives.jsd() if is_plain else objectives.forward_kl(**terms)
    linear, _ = fusedjax.linear_distillation_loss(
        hidden, head, teacher, labels, objective, **TRITON
    )
    return (
        linear + fusedjax.distillation_loss(hidden, teacher.hidden, labels, objective, **TRITON)[0]
    )


def unused_in(dtype):
    return {"_delta_repair_kernel"} if jnp.dtype(dtype) == jnp.float32 else set()


def assert_sound(kernels, capability, folder):
    for kernel in kernels:
        assert kernel.shared_mem_bytes <= 1024 * SHARED_MEMORY_KIB[capability], kernel.name
        assert not UNDEFINED_ACCESS.search(kernel.llir), kernel.name
        assert "Performance Loss" not in assemble(kernel.binary, folder), kernel.name


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
@pytest.mark.parametrize(
    ("dtype", "is_plain", "features"),
    [
        (jnp.bfloat16, True, 2048),
        (jnp.bfloat16, False, 1000),
        (jnp.float16, True, 1001),
        (jnp.float16, False, 576),
        (jnp.float32, True, 576),
    ],
)
def test_every_kernel_compiles_and_fits(capability, dtype, is_plain, features, compiled, tmp_path):
    weights = (features, 151_936) if is_plain else (50_257, features)
    differentiate = jax.value_and_grad(functools.partial(every_loss, is_plain=is_plain), (0, 1))
    lower(
        capability, differentiate, ((8192, features), dtype), (weights, dtype), ((8192,), "int32")
    )
    assert {kernel.name for kernel in compiled} == LOSS_KERNELS
    assert_sound(compiled, capability, tmp_path)


def every_layer(x, scale):
    """`x` is `[batch, length, heads, head_dim]`, and `scale` is `[heads * head_dim]`."""
    rows, positions = x.reshape(*x.shape[:2], -1), jnp.arange(x.shape[1])
    multimodal = {"rotary_dim": 12, "sections": (2, 2, 2), "interleave_sections": True}
    groups = {"num_groups": x.shape[2], **TRITON}
    results = [
        fusedjax.geglu(x, x, **TRITON),
        fusedjax.swiglu(x, x, **TRITON),
        fusedjax.rms_norm(x, None, **TRITON),
        *fusedjax.add_rms_norm(rows, rows, scale, offset=1.0, **TRITON),
        fusedjax.gated_rms_norm(rows, rows, scale, **TRITON),
        fusedjax.layer_norm(rows, scale, scale, **TRITON),
        fusedjax.group_norm(rows, scale, scale, **groups),
        fusedjax.group_norm(rows.mT, scale, None, channel_axis=1, **groups),
        fusedjax.rope(x, positions, **TRITON),
        fusedjax.rope(x, jnp.stack(3 * [positions]), **multimodal, **TRITON),
    ]
    return sum(each.sum() for each in results)


@pytest.mark.parametrize(
    ("capability", "shape", "dtype"),
    [
        *((each, (8, 2048, 32, 128), jnp.bfloat16) for each in SHARED_MEMORY_KIB),
        (75, (2, 1000, 64, 256), jnp.float32),  # The widest whole rows, in the least memory.
        (89, (1, 333, 7, 2602), jnp.float16),  # Odd sizes, and norms of two launches.
    ],
)
def test_every_layer_kernel_compiles_and_fits(capability, shape, dtype, compiled, tmp_path):
    scale = ((shape[2] * shape[3],), jnp.float32)
    lower(capability, jax.value_and_grad(every_layer, (0, 1)), (shape, dtype), scale)
    assert {kernel.name for kernel in compiled} == LAYER_KERNELS
    assert_sound(compiled, capability, tmp_path)


def every_delta_op(key, value, gate, kernel, segment_ids):
    """A long call, and one token that goes on from its state."""
    total, conv_state, state = 0, None, None
    for part in (slice(None), slice(1)):
        options = {"segment_ids": None if kernel.shape[0] == 4 else segment_ids[:, part], **TRITON}
        x = jax.lax.collapse(value[:, part], 2)
        bias = None if conv_state is None else kernel[0, 0]
        y, conv_state = fusedjax.causal_conv1d(
            x, kernel, bias, activation="silu", state=conv_state, **options
        )
        arrays = (each[:, part] for each in (key, key, value, gate, gate))
        output, state = fusedjax.gated_delta_rule(*arrays, state=state, **options)
        # A gradient of the single token would only compile the chunked kernels again.
        total += y.sum() + (jax.lax.stop_gradient(output) if part.stop else output).sum()
    return total


@pytest.mark.parametrize(
    ("capability", "keys", "values", "width", "dtype"),
    [
        (90, (16, 128), (16, 128), 4, jnp.bfloat16),
        (90, (4, 256), (8, 72), 3, jnp.float32),
        (100, (16, 128), (32, 128), 3, jnp.bfloat16),
        (89, (16, 128), (32, 128), 3, jnp.bfloat16),
        (80, (3, 20), (6, 130), 2, jnp.float16),
        (75, (16, 128), (16, 128), 3, jnp.float16),
    ],
)
def test_every_delta_kernel_compiles_and_fits(
    capability, keys, values, width, dtype, compiled, tmp_path
):
    """A width of 4 stands for whole rows, and any other for packed ones."""
    tokens = (2, 8192 if width == 4 else 1000)
    shapes = (
        ((*tokens, *keys), dtype),
        ((*tokens, *values), dtype),
        ((*tokens, values[0]), "float32"),
    )
    shapes += ((width, 1, values[0] * values[1]), "float32"), (tokens, "int32")
    lower(capability, jax.value_and_grad(every_delta_op, range(4)), *shapes)
    assert {kernel.name for kernel in compiled} == DELTA_KERNELS - unused_in(dtype)
    if width == 4:
        assert all("cp.async" in each.binary for each in compiled if "walk" in each.name)
    assert_sound(compiled, capability, tmp_path)


def attention_total(implementation, query, key, starts):
    choice = choose_attention(implementation, fusedjax.Axes(), query)
    return packed_attention(query, key, key, starts, None, query.shape[1], choice).sum()


@pytest.mark.parametrize(
    ("capability", "length", "head_dim", "dtype"),
    [
        *((each, 2048, dim, "bfloat16") for each in (80, 89, 90, 100) for dim in (64, 128, 256)),
        (90, 333, 200, "float16"),
        (90, 5, 8, "bfloat16"),
        (90, 333, 72, "float32"),
        (75, 333, 256, "float16"),
    ],
)
def test_every_attention_kernel_compiles_and_fits(
    capability, length, head_dim, dtype, compiled, tmp_path
):
    shapes = [((2, length, heads, head_dim), dtype) for heads in (8, 2)]
    differentiate = jax.grad(functools.partial(attention_total, "triton"), (0, 1))
    lower(capability, differentiate, *shapes, ((2, length), "int32"))
    assert {kernel.name for kernel in compiled} == ATTENTION_KERNELS
    assert_sound(compiled, capability, tmp_path)


@pytest.mark.parametrize(
    ("capability", "head_dim", "dtype", "takes_kernels"),
    [
        (90, 16, "bfloat16", True),
        (80, 16, "float16", True),
        (75, 16, "float16", False),
        (90, 16, "float32", False),
        (90, 264, "bfloat16", False),
    ],
)
def test_attention_s_default(capability, head_dim, dtype, takes_kernels):
    shapes = *2 * [((1, 9, 1, head_dim), dtype)], ((1, 9), "int32")
    lowered = lower(capability, functools.partial(attention_total, None), *shapes)
    assert ("triton_kernel_call" in lowered.as_text()) == takes_kernels


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
@pytest.mark.parametrize("make", [objectives.forward_kl, objectives.reverse_kl, objectives.tvd])
def test_every_other_divergence_compiles(capability, make, compiled, tmp_path):
    def loss(student, teacher):
        return fusedjax.distillation_loss(student, teacher, None, make(), **TRITON)[0]

    lower(capability, jax.grad(loss), *2 * [((512, 151_936), jnp.bfloat16)])
    assert "_divergence_gradient_kernel" in {kernel.name for kernel in compiled}
    assert_sound(compiled, capability, tmp_path)


@pytest.mark.parametrize(
    ("capability", "dtype"), [(75, "float32"), (90, "bfloat16"), (100, "bfloat16")]
)
def test_the_self_check_fits_in_a_card_s_default_dtype(capability, dtype, compiled, tmp_path):
    for case in CASES.values():
        both_passes = functools.partial(comparison.both_passes, case, "triton")
        lower(capability, both_passes, *((shape, dtype) for shape in case.shapes))
    assert {kernel.name for kernel in compiled} == KERNELS - unused_in(dtype)
    assert_sound(compiled, capability, tmp_path)


@pytest.mark.parametrize("name", ["grpo", "gspo", "dpo", "jsd"])
def test_post_training_takes_the_kernels_by_default(name, compiled, tmp_path):
    differentiate = jax.grad(lambda *arrays: LOSSES[name](fusedjax, *arrays)[0], (0, 1))
    shapes = ((8, 2048, 2048), "bfloat16"), ((2048, 128_256), "bfloat16"), ((8, 2048), "int32")
    assert "triton_kernel_call" in lower(90, differentiate, *shapes).as_text()
    assert_sound(compiled, 90, tmp_path)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("rows", "features", "vocab"), [(3, 1, 200), (111, 45, 531), (48, 16, 50)])
def test_loads_for_the_tile_after_the_last_are_defined(dtype, rows, features, vocab, compiled):
    """The pipeliner works out that tile's addresses ahead of time, and only then masks them."""
    differentiate = jax.grad(functools.partial(every_loss, is_plain=True), (0, 1))
    shapes = ((rows, features), dtype), ((features, vocab), dtype), ((rows,), "int32")
    lower(90, differentiate, *shapes)
    assert compiled
    assert not [kernel.name for kernel in compiled if UNDEFINED_ACCESS.search(kernel.llir)]


class AbsentDevices(Layout):
    def mesh(self, way):
        names, sizes = zip(*self.sizes, strict=True)
        return jax.sharding.AbstractMesh(sizes, names, super().mesh(way).axis_types)


@pytest.mark.parametrize(
    ("capability", "way", "vocab_size"),
    [(90, "explicit", 151_665), (90, "auto", None), (80, "manual", 151_665)],
)
def test_the_sharded_path_lowers_for_eight_gpus(capability, way, vocab_size, compiled, tmp_path):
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
    assert_sound(compiled, capability, tmp_path)


def delta_net(axes, x, gate, segment_ids):
    options = {"segment_ids": segment_ids, "axes": axes}
    y, _ = fusedjax.causal_conv1d(x, jnp.ones((4, 1, 1)).repeat(x.shape[-1], 2), **options)
    y = y.reshape(*gate.shape, -1)
    return fusedjax.gated_delta_rule(y, y, y, gate, gate, **options)[0]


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
    assert {kernel.name for kernel in compiled} == DELTA_KERNELS - {"_delta_recurrent_kernel"}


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
