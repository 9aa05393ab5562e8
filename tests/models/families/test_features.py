"""Each family takes packings, a cache, the kernels, 4-bit weights, float8 and meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fusedjax
from fusedjax import linear_log_probs, models, shift_labels
from tests.models.checkpoint.adapters import load, with_lora
from tests.models.families.checkpoints import FAMILIES, TOKENS, written
from tests.models.helpers import assert_all_close, assert_close, by_name
from tests.models.meshes import AXES, make_mesh, needs_eight_devices

pytestmark = pytest.mark.parametrize(
    "family", [name for name, settings in FAMILIES.items() if "text_config" not in settings]
)
# The second pair of rows shares six tokens with the first.
ROWS = np.concatenate([TOKENS, np.where(np.arange(13) < 6, TOKENS, TOKENS[::-1])])[:, :12]


@jax.jit
@jax.value_and_grad
def step(model, tokens):
    return fusedjax.linear_cross_entropy(model(tokens), model.head, shift_labels(ROWS))


def gradients(model, tokens=ROWS):
    return by_name(nnx.state(step(model, tokens)[1], nnx.Param))


def assert_samples_as_it_trains(model, tolerance=1e-4):
    options = {"max_new_tokens": 5, "eos_token_id": (), "group_size": 2}
    tokens, mask, drawn = models.generate(model, TOKENS[:, :6], jax.random.key(0), **options)
    labels = shift_labels(tokens, where=mask)
    again = jax.jit(lambda model: linear_log_probs(model(tokens), model.head, labels))(model)
    assert_close(drawn[:, 1:], again[:, :-1], tolerance)


@pytest.mark.slow
def test_a_packing_and_a_cache_give_what_plain_rows_do(family, tmp_path):
    written(FAMILIES[family], tmp_path)
    model, call = load(tmp_path), jax.jit(lambda model, *x, **inputs: model(*x, **inputs))
    assert_all_close(gradients(model, fusedjax.pack(ROWS, length=40)), gradients(model), 1e-4)
    _, cache = call(model, ROWS[:, :6], cache=model.init_cache(4, 12))
    assert_close(call(model, ROWS[:, 6:], cache=cache)[0], call(model, ROWS)[:, 6:], 1e-4)


@pytest.mark.slow
def test_the_kernels_train_and_sample_what_xla_does(family, tmp_path):
    written(FAMILIES[family], tmp_path)
    model = load(tmp_path)
    model.set_attributes(implementation="xla")
    expected = gradients(model)
    model.set_attributes(implementation="triton")
    assert_all_close(gradients(model), expected, 1e-4)
    assert_samples_as_it_trains(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"quantize": "nf4"}, {"matmul_dtype": jnp.float8_e4m3fn}], ids=["nf4", "float8"]
)
def test_narrow_weights_with_adapters_sample_as_they_train(family, options, tmp_path):
    wide = {"hidden_size": 64} | ({"num_attention_heads": 8} if family == "phi4" else {})
    written(FAMILIES[family] | wide, tmp_path)
    model, exact = with_lora(load(tmp_path, **options)), with_lora(load(tmp_path))
    hidden = [jax.jit(type(model).__call__)(each, ROWS) for each in (model, exact)]
    assert not np.allclose(*hidden, atol=1e-3)
    assert_samples_as_it_trains(model, 1e-3)


@pytest.mark.slow
def test_a_new_model_in_bfloat16_starts_from_a_uniform_guess(family):
    model = models.from_config(FAMILIES[family], dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    loss, found = step(model, ROWS)
    assert abs(loss - np.log(131)) < 0.2
    assert all(np.isfinite(each).all() for each in by_name(found).values())
    assert jax.eval_shape(lambda: model(ROWS)).dtype == jnp.bfloat16


@needs_eight_devices
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("Explicit", {"fsdp": 2, "tensor": 2}), ("Auto", {"fsdp": 2, "sequence": 2})],
)
def test_a_mesh_trains_and_samples_what_one_device_does(family, kind, sizes, tmp_path):
    written(FAMILIES[family] | {"intermediate_size": 32}, tmp_path)

    def results(model):
        drawn = models.generate(model, ROWS[:, :6], jax.random.key(0), max_new_tokens=2)
        _, cache = model(ROWS[:, :6], cache=model.init_cache(4, 12))
        continued = model(ROWS[:, 6:], cache=cache)[0]
        return gradients(model) | {"drawn": drawn[2], "continued": continued}

    expected = results(load(tmp_path))
    with jax.set_mesh(make_mesh(kind, **sizes)):
        assert_all_close(results(load(tmp_path, axes=AXES, remat=True)), expected, 1e-4)
