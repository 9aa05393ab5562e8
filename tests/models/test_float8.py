"""A model with `matmul_dtype`, against one whose plain layers are given `float8_dot_general`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fusedjax
from benchmarks.jobs import float8 as benchmark
from benchmarks.jobs import float8_training as training
from fusedjax import linear_cross_entropy, linear_log_probs, models, shift_labels
from tests.models.checkpoint.adapters import FAMILIES, WIDE, base_model, load, log_probs, with_lora
from tests.models.families import checkpoints
from tests.models.helpers import (
    assert_all_close,
    assert_close,
    by_name,
    random_tokens,
    randomised,
    shapes_in,
)
from tests.models.meshes import AXES, make_mesh, needs_eight_devices

FLOAT8 = {"matmul_dtype": jnp.float8_e4m3fn}
TOKENS = random_tokens(4, 8) % 100


@jax.jit
@jax.value_and_grad
def step(model):
    return linear_cross_entropy(model(TOKENS), model.head, shift_labels(TOKENS))


def saved(family, folder, **settings):
    models.save_pretrained(base_model(family, **settings), folder)
    return folder


@pytest.mark.wide
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_the_layers_projections_round_and_the_head_and_routers_do_not(family, tmp_path):
    model, by_hand = load(saved(family, tmp_path), **FLOAT8), load(tmp_path)
    exact = step(by_hand)[0]
    for path, layer in nnx.iter_modules(by_hand.layers):
        if isinstance(layer, nnx.Linear) and "_proj" in path[-1]:
            layer.dot_general = fusedjax.float8_dot_general
        if path[-1:] == ("experts",):
            layer.matmul_dtype = jnp.float8_e4m3fn
    (loss, gradients), expected = step(model), step(by_hand)
    assert_close(loss, expected[0])
    assert_all_close(by_name(gradients), by_name(expected[1]))
    assert 1e-5 < abs(loss / exact - 1) < 0.02


@pytest.mark.slow
def test_the_kernels_take_each_mlp_as_one_op_and_give_xlas_gradients(tmp_path):
    model = load(saved("llama", tmp_path), **FLOAT8)
    model.set_attributes(implementation="xla")
    expected = by_name(step(model)[1])
    model.set_attributes(implementation="triton")
    assert_all_close(by_name(step(model)[1]), expected, 0.02)
    mlp = model.layers[0].mlp
    x, wide = jnp.ones((5, mlp.features)), (5, mlp.intermediate_features)
    kept = jax.eval_shape(lambda mlp, x: jax.vjp(type(mlp).__call__, mlp, x)[1], mlp, x)
    assert [each.shape for each in jax.tree.leaves(kept)].count(wide) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantize", "implementation"),
    [
        ("llama", None, None),
        ("tied", None, "triton"),
        ("qwen3_5_text", "nf4", None),
        ("mixtral", None, "triton"),
        ("qwen3_moe", "nf4", None),
    ],
)
def test_the_sampler_rounds_as_the_trainer_does(family, quantize, implementation, tmp_path):
    model = with_lora(load(saved(family, tmp_path, **WIDE), quantize=quantize, **FLOAT8))
    model.set_attributes(implementation=implementation)
    tokens, mask, drawn = models.generate(model, TOKENS[:1], jax.random.key(0), max_new_tokens=3)
    again = linear_log_probs(model(tokens), model.head, shift_labels(tokens, where=mask))
    # On Hopper, only the experts' taller tiles sum 128 terms inexactly, and a prompt may get those.
    is_inexact = family == "mixtral" and jax.default_backend() == "gpu"
    assert_close(drawn[:, 1:], again[:, :-1], 0.01 if is_inexact else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_experts"])
def test_every_kind_of_experts_rounds_and_the_sampler_rounds_them_once(family):
    settings = checkpoints.FAMILIES[family]
    model = randomised(models.from_config(settings, dtype="float32", **FLOAT8, rngs=nnx.Rngs(0)), 0)

    def sample(model):
        return models.generate(model, 1 + TOKENS[:1], jax.random.key(0), max_new_tokens=3)

    def scored(model):
        labels = shift_labels(tokens, where=mask)
        return nnx.jit(lambda model: linear_log_probs(model(tokens), model.head, labels))(model)

    tokens, mask, drawn = sample(model)
    assert_close(drawn[:, 1:], scored(model)[:, :-1], 1e-4)
    stacks = [each for path, each in nnx.iter_modules(model) if path[-1:] == ("experts",)]
    program = jax.make_jaxpr(sample)(model).jaxpr
    assert [*shapes_in(program, "abs")].count(stacks[0].gate_up_proj[...].mT.shape) == len(stacks)
    for each in stacks:
        each.matmul_dtype = None
    assert np.abs(drawn[:, 1:] - scored(model)[:, :-1]).max() > 1e-3


def test_sampling_rounds_the_weights_before_its_loop():
    model = models.from_config(FAMILIES["llama"], **FLOAT8, rngs=nnx.Rngs(0))
    program = jax.make_jaxpr(
        lambda model: models.generate(model, TOKENS[:1], jax.random.key(0), max_new_tokens=3)
    )(model)
    (whole,) = (each for each in program.eqns if each.params.get("name") == "sample_all")
    loops = [each for each in whole.params["jaxpr"].eqns if each.primitive.name == "while"]
    down = model.layers[0].mlp.down_proj.kernel.shape[::-1]
    assert down in shapes_in(whole.params["jaxpr"].jaxpr, "abs")
    assert loops
    for loop in loops:
        assert down not in shapes_in(loop.params["body_jaxpr"].jaxpr, "abs")


def test_the_base_of_adapters_stays_in_float8_and_a_save_is_not_rounded(tmp_path):
    model = load(saved("llama", tmp_path), **FLOAT8)
    expected = log_probs(model)
    models.save_pretrained(model, tmp_path / "again")
    np.testing.assert_array_equal(log_probs(load(tmp_path / "again")), log_probs(load(tmp_path)))
    assert_close(log_probs(models.without_adapters(with_lora(model))), expected)


@needs_eight_devices
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("Explicit", {"fsdp": 2, "tensor": 2}), ("Auto", {"fsdp": 2, "sequence": 2})],
)
def test_a_mesh_trains_and_samples_what_one_device_does(kind, sizes, tmp_path):
    def results(model):
        drawn = models.generate(model, TOKENS, jax.random.key(0), max_new_tokens=2)
        return by_name(step(model)[1]) | {"log_probs": drawn[2]}

    expected = results(load(saved("llama", tmp_path, intermediate_size=48), **FLOAT8))
    with jax.set_mesh(make_mesh(kind, **sizes)):
        assert_all_close(results(load(tmp_path, axes=AXES, remat=True, **FLOAT8)), expected, 1e-4)


@needs_eight_devices
@pytest.mark.slow
def test_split_experts_sample_what_one_device_does(tmp_path):
    def drawn(model):
        return models.generate(model, TOKENS, jax.random.key(0), max_new_tokens=2)[2]

    expected = drawn(load(saved("mixtral", tmp_path), **FLOAT8))
    axes = fusedjax.Axes(batch=("data", "fsdp"), features="fsdp", experts="data")
    with jax.set_mesh(make_mesh("Explicit", data=2, fsdp=2)):
        assert_close(drawn(load(tmp_path, axes=axes, **FLOAT8)), expected, 1e-4)


def test_another_dtype_is_refused_before_anything_is_read():
    with pytest.raises(ValueError, match=r"`matmul_dtype` must be jnp\.float8_e4m3fn or None"):
        models.from_pretrained("no/such/folder", matmul_dtype=jnp.bfloat16)


@pytest.mark.slow
def test_the_benchmark_finds_float8_further_from_float32_than_bfloat16(monkeypatch, tmp_path):
    monkeypatch.setattr(benchmark, "COMPLETION", 2)
    results = benchmark.measure(str(saved("llama", tmp_path)), TOKENS)
    exact, narrow, narrowest = (each["gradient_error"] for each in results.values())
    assert 0 == exact < narrow < narrowest
    assert all(f"| {name} |" in benchmark.table(results) for name in benchmark.WAYS)


@pytest.mark.slow
def test_a_short_run_on_real_text_learns_as_much_in_float8():
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1}
    plan = training.Plan(training.SETTINGS | sizes | {"num_attention_heads": 3}, 80, 4, 32)
    rows, held_out = training.library_source(plan.length)
    losses = {
        name: training.held_out_loss(plan, *training.RUNS[name], rows, held_out[:64])
        for name in ("bfloat16", "float8")
    }
    assert losses["bfloat16"] < np.log(256) - 0.5
    assert 0 < abs(losses["float8"] / losses["bfloat16"] - 1) < 0.01
    assert "| float8 |" in training.table(losses)
