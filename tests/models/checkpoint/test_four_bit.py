"""`quantize="nf4"`: what is rounded and when, on a mesh too, and saving it again."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from fusedjax import Axes, models, quantize_nf4
from fusedjax.models._tuning import four_bit
from fusedjax.nnx.linear import FourBit
from tests.models.checkpoint.adapters import (
    FAMILIES,
    TOKENS,
    WIDE,
    assert_differ,
    assert_same_log_probs,
    base_model,
    load,
    log_probs,
    saved_base,
    with_lora,
)
from tests.models.helpers import by_name, same_weights
from tests.models.meshes import make_mesh, needs_eight_devices, part_shape

CONFIG = FAMILIES["qwen3_moe"] | WIDE
ROUNDED = {
    *(f"layers.{layer}.self_attn.{name}_proj.kernel" for layer in (0, 1) for name in "qkv"),
    *(f"layers.0.mlp.{name}_proj.kernel" for name in ("gate", "up")),
    *(f"layers.1.mlp.experts.{name}_proj" for name in ("gate_up", "down")),
}


@pytest.fixture
def folder(tmp_path):
    models.save_pretrained(base_model("qwen3_moe", **WIDE), tmp_path / "base")
    return tmp_path / "base"


def four_bit_names(model):
    found = nnx.iter_modules(model)
    return {".".join(map(str, path)) for path, each in found if isinstance(each, FourBit)}


def assert_is_rounded(model, whole):
    want = by_name(whole)
    for name in ROUNDED:
        packed = quantize_nf4(want.pop(name))
        want |= {f"{name}.codes": packed.codes, f"{name}.scales": packed.scales}
    got = by_name(model)
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_array_equal(got[name], np.asarray(want[name], got[name].dtype), name)


def test_the_layers_weights_are_rounded_from_their_stored_values(folder):
    model = load(folder, quantize="nf4", dtype=jnp.bfloat16)
    assert_is_rounded(model, load(folder))
    assert model.lm_head.kernel.dtype == model.norm.scale.dtype == jnp.bfloat16


def test_a_new_model_rounds_the_weights_that_it_would_draw():
    model = models.from_config(CONFIG, rngs=nnx.Rngs(1), quantize="nf4", dtype=jnp.float32)
    assert_is_rounded(model, models.from_config(CONFIG, rngs=nnx.Rngs(1)))


def test_param_dtype_follows_dtype_only_beside_4_bits():
    def held(config=CONFIG, **options):
        model = nnx.eval_shape(lambda: models.from_config(config, rngs=nnx.Rngs(0), **options))
        return model.embed_tokens.embedding.dtype, four_bit_names(model)

    assert held(dtype="bfloat16") == (jnp.float32, set())
    assert held(dtype="bfloat16", quantize="nf4") == (jnp.bfloat16, ROUNDED)
    assert held(dtype="bfloat16", quantize="nf4", param_dtype="float32") == (jnp.float32, ROUNDED)
    settings = {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}
    assert held(CONFIG | settings, dtype="float16") == (jnp.float16, ROUNDED)


def test_the_vision_tower_is_not_rounded():
    config = FAMILIES["qwen3_5"]
    config = config | {"text_config": config["text_config"] | {"hidden_size": 64}}
    config["vision_config"] = config["vision_config"] | {"hidden_size": 64, "out_hidden_size": 64}
    model = nnx.eval_shape(lambda: models.from_config(config, rngs=nnx.Rngs(0), quantize="nf4"))
    assert "layers.0.linear_attn.in_proj_qkv.kernel" in four_bit_names(model)
    assert all(name.startswith("layers.") for name in four_bit_names(model))


@pytest.mark.parametrize("is_new", [False, True])
def test_only_one_unrounded_tensor_exists_at_a_time(is_new, folder, monkeypatch):
    shapes = {(128, 32), (128, 16), (128, 37), (4, 128, 128), (4, 64, 128)}
    earlier, counts, rounded = jax.live_arrays(), [], four_bit.rounded

    def counted(*arguments):
        floats = (x for x in jax.live_arrays() if x.shape in shapes and x.dtype == jnp.float32)
        counts.append(len({*map(id, floats)} - {*map(id, earlier)}))
        return rounded(*arguments)

    monkeypatch.setattr(four_bit, "rounded", counted)
    if is_new:
        models.from_config(CONFIG, rngs=nnx.Rngs(0), quantize="nf4", dtype=jnp.float32)
    else:
        load(folder, quantize="nf4")
    assert counts == [1] * len(ROUNDED)


def test_a_save_merges_into_16_bits_unless_told_otherwise(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch = pytest.importorskip("torch")
    saved_base("qwen3_moe", tmp_path / "base", **WIDE, tie_word_embeddings=True)
    model = with_lora(load(tmp_path / "base", quantize="nf4"), targets=["all-linear", "lm_head"])
    want = log_probs(model)
    models.save_pretrained(model, tmp_path / "narrow")
    narrow = load_file(tmp_path / "narrow" / "model.safetensors")
    assert {each.dtype.name for each in narrow.values()} == {"bfloat16"}

    models.save_pretrained(model, tmp_path / "wide", dtype=jnp.float32)
    assert not json.loads((tmp_path / "wide" / "config.json").read_text())["tie_word_embeddings"]
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "wide", experts_implementation="eager"
    )
    with torch.no_grad():
        got = reference(torch.tensor(TOKENS)).logits.log_softmax(-1).numpy()
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)

    models.save_adapter(model, tmp_path / "adapter")
    assert same_weights(load(tmp_path / "adapter", quantize="nf4"), model)
    assert_differ(log_probs(load(tmp_path / "adapter")), want)


def test_what_4_bits_cannot_do(folder, tmp_path):
    with pytest.raises(ValueError, match=r"`quantize`.*'int8'"):
        load(folder, quantize="int8")
    models.save_pretrained(base_model("llama"), tmp_path / "narrow")
    with pytest.raises(ValueError, match=r"multiple of 64.*`hidden_size` is 24"):
        load(tmp_path / "narrow", quantize="nf4")

    models.save_adapter(with_lora(load(folder), modules_to_save=["experts"]), tmp_path / "adapter")
    model = load(folder, quantize="nf4")
    with pytest.raises(ValueError, match=r"4-bit weights cannot be trained.*experts"):
        with_lora(model, modules_to_save=["experts"])
    with pytest.raises(ValueError, match=r"4-bit weights cannot be trained.*experts"):
        models.load_adapter(model, tmp_path / "adapter")
    assert same_weights(model, load(folder, quantize="nf4"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes' fp4"),
        ({"load_in_8bit": True, "bnb_4bit_quant_type": "nf4"}, "bitsandbytes' 8 bits"),
        ({"quant_method": "gptq", "bits": 4}, "'gptq'"),
    ],
)
def test_other_quantisers_are_named(settings, message, folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": settings}))
    with pytest.raises(ValueError, match=f"`quantization_config`.*Received {message}"):
        load(folder)


@needs_eight_devices
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_mesh_splits_codes_and_scales_alike_and_between_blocks(kind, tmp_path):
    # `o_proj` has one block of inputs, which two devices cannot share.
    config = CONFIG | {"head_dim": 16, "intermediate_size": 128}
    saved_base("qwen3_moe", tmp_path / "base", **config)
    axes = Axes(features="fsdp", heads="tensor", experts="data")
    with jax.set_mesh(make_mesh(kind, data=2, fsdp=2, tensor=2)):
        model = load(tmp_path / "base", quantize="nf4", axes=axes)
        new = models.from_config(config, rngs=nnx.Rngs(1), quantize="nf4", axes=axes)
        models.save_pretrained(with_lora(nnx.clone(model)), tmp_path / "merged", dtype="float32")
        hidden = np.asarray(model(TOKENS))
    for each in (model, new):
        attention, mlp = each.layers[0].self_attn, each.layers[0].mlp
        held = [x.kernel for x in (attention.q_proj, attention.o_proj, mlp.down_proj)]
        held.append(each.layers[1].mlp.experts.gate_up_proj)
        assert [[*map(part_shape, jax.tree.leaves(x[...]))] for x in held] == [
            [(16, 32), (1, 32)],
            [(16, 64), (1, 64)],
            [(16, 64), (1, 64)],
            [(2, 16, 128), (2, 1, 128)],
        ]
    want = load(tmp_path / "base", quantize="nf4")
    assert same_weights(model, want)
    assert same_weights(new, models.from_config(config, rngs=nnx.Rngs(1), quantize="nf4"))
    np.testing.assert_allclose(hidden, jax.jit(lambda m: m(TOKENS))(want), atol=1e-3)
    models.save_pretrained(with_lora(want), tmp_path / "want", dtype="float32")
    assert_same_log_probs(log_probs(load(tmp_path / "merged")), log_probs(load(tmp_path / "want")))
