import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

from fusedjax import linear_cross_entropy, models, shift_labels
from tests.models.helpers import (
    assert_all_close,
    assert_close,
    by_name,
    jitted_logits,
    random_tokens,
    randomised,
    shapes_in,
    tiny_model,
)

TOKENS = random_tokens(2, 11)
ADAPTERS = nnx.DiffState(0, nnx.LoRAParam)


def lora(linear, kind=nnx.LoRA):
    return kind(linear.in_features, 3, linear.out_features, base_module=linear, rngs=nnx.Rngs(0))


def adapted(**options):
    model = tiny_model(**options)
    layer = model.layers[0]
    layer.self_attn.q_proj = lora(layer.self_attn.q_proj)
    layer.mlp.down_proj = lora(layer.mlp.down_proj)
    return model


def loss(model):
    return linear_cross_entropy(model(TOKENS), model.head, shift_labels(TOKENS))


def test_training_changes_the_adapters_alone():
    model = adapted(dtype=jnp.bfloat16, remat=True)
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.LoRAParam)
    before = by_name(model)

    @nnx.jit
    def step(model, optimizer):
        value, gradients = nnx.value_and_grad(loss, argnums=ADAPTERS)(model)
        optimizer.update(model, gradients)
        return value

    losses = [step(model, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] - 1
    for name, values in by_name(model).items():
        assert np.array_equal(values, before[name]) == ("lora" not in name), name


@pytest.mark.parametrize(("tied", "remat"), [(True, False), (False, True)])
def test_no_gradient_is_formed_for_a_frozen_head(tied, remat):
    model = adapted(tie_word_embeddings=tied, remat=remat)

    def products_shaped_like_the_head(argnums):
        jaxpr = jax.make_jaxpr(nnx.grad(loss, argnums=argnums))(model).jaxpr
        return [shape for shape in shapes_in(jaxpr, "dot_general") if sorted(shape) == [24, 131]]

    assert products_shaped_like_the_head(0)
    assert not products_shaped_like_the_head(ADAPTERS)


def test_an_adapter_on_the_head_gets_its_gradient():
    model = tiny_model()
    model.lm_head = lora(model.lm_head)
    randomised(model, seed=1)

    def plain_loss(model):
        logits = model.lm_head(model(TOKENS))[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()

    got, want = (jax.jit(nnx.grad(fn, argnums=ADAPTERS))(model) for fn in (loss, plain_loss))
    assert_all_close(by_name(got), by_name(want))


def test_a_save_merges_adapters_and_leaves_the_model_as_it_was(tmp_path):
    model = adapted(mlp_bias=True)
    mlp = model.layers[0].mlp
    mlp.down_proj = lora(mlp.down_proj.base_module)
    mlp.down_proj = nnx.LoRA(37, 2, 24, base_module=mlp.down_proj, rngs=nnx.Rngs(0))
    mlp.up_proj = nnx.LoRALinear(24, 37, lora_rank=2, rngs=nnx.Rngs(0))
    model.lm_head = lora(model.lm_head)
    want = jitted_logits(randomised(model, seed=1), TOKENS)

    models.save_pretrained(model, tmp_path)
    assert_close(jitted_logits(models.from_pretrained(tmp_path, dtype="float32"), TOKENS), want)
    np.testing.assert_array_equal(jitted_logits(model, TOKENS), want)


def test_a_save_keeps_the_bases_dtype_unless_a_small_update_needs_float32(tmp_path):
    model = adapted(param_dtype=jnp.bfloat16)
    adapter = model.layers[0].self_attn.q_proj
    adapter.lora_b[...] = jnp.full_like(adapter.lora_b[...], 1e-4)
    models.save_pretrained(model, tmp_path)
    assert {each.dtype.name for each in load_file(tmp_path / "model.safetensors").values()} == {
        "bfloat16"
    }
    models.save_pretrained(model, tmp_path, dtype=jnp.float32)
    saved = models.from_pretrained(tmp_path).layers[0].self_attn.q_proj.kernel[...]
    update = saved - adapter.base_module.kernel[...]
    assert_close(update, adapter.lora_a[...] @ adapter.lora_b[...], 1e-3)


def test_an_adapter_with_its_own_formula_is_refused(tmp_path):
    class ScaledLoRA(nnx.LoRA):
        def __call__(self, x):
            return self.base_module(x) + 2 * x @ self.lora_a @ self.lora_b

    model = tiny_model()
    model.lm_head = lora(model.lm_head, ScaledLoRA)
    with pytest.raises(ValueError, match=r"`lm_head`.*ScaledLoRA"):
        models.save_pretrained(model, tmp_path)
    with pytest.raises(ValueError, match=r"`lm_head`.*ScaledLoRA"):
        loss(model)
