"""The families with experts, against transformers, and their routing."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from safetensors.numpy import load_file, save_file

from fusedjax import Axes, linear_log_probs, load_balancing_loss, models, pack, shift_labels
from tests.models.helpers import (
    TINY,
    assert_all_close,
    assert_close,
    by_name,
    random_tokens,
    random_values,
    same_weights,
    tiny_model,
)
from tests.models.meshes import make_mesh, needs_eight_devices, part_shape
from tests.models.qwen3_5 import helpers as qwen

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 10}
QWEN = (
    qwen.TEXT | EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 14}
)
del QWEN["intermediate_size"]
FAMILIES = {
    "mixtral": TINY | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 5},
    "qwen3_moe": TINY
    | EXPERTS
    | {"model_type": "qwen3_moe", "num_hidden_layers": 2, "norm_topk_prob": True},
    "some dense": TINY
    | EXPERTS
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
    "qwen3_5_moe_text": QWEN,
    "qwen3_5_moe": qwen.MULTIMODAL | {"model_type": "qwen3_5_moe", "text_config": QWEN},
}
TOKENS = random_tokens(4, 12) % 100
MASK = np.arange(12) < np.array([[12], [7], [12], [3]])


def reference_class(settings):
    has_vision = "vision_config" in settings
    return (
        transformers.AutoModelForImageTextToText
        if has_vision
        else transformers.AutoModelForCausalLM
    )


def write_reference(settings, folder, **options):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    model = reference_class(settings).from_config(config, experts_implementation="eager").eval()
    rng = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        values = random_values(rng, name, parameter.shape) - 3 * ("A_log" in name)
        # Larger matrices magnify float32's rounding to the tolerance, on its way through a tower.
        values /= 2 if parameter.ndim > 1 else 1
        parameter.data = torch.tensor(values).float()
    model.save_pretrained(folder, **options)
    return model


def gradients_of(reference):
    """Spells out the documented parameter names, without the loader's own mapping."""
    gradients = {}
    for name, parameter in reference.named_parameters():
        layer, _, leaf = name.removeprefix("model.").removeprefix("language_model.").rpartition(".")
        if leaf == "weight":
            is_table = layer.endswith(("embed_tokens", "pos_embed"))
            leaf = "scale" if "norm" in layer else "embedding" if is_table else "kernel"
        gradient = parameter.grad.numpy()
        gradient = gradient.swapaxes(1, 2) if layer.endswith(".experts") else gradient
        gradients[f"{layer}.{leaf}"] = gradient.T if leaf == "kernel" else gradient
    return gradients


@pytest.mark.wide
@pytest.mark.parametrize("family", FAMILIES)
def test_log_probs_every_gradient_and_greedy_tokens(family, tmp_path):
    reference = write_reference(FAMILIES[family], tmp_path, max_shard_size="20KB")
    model = models.from_pretrained(tmp_path, dtype="float32", remat=family == "qwen3_moe")
    batch, inputs = {"input_ids": TOKENS}, {"tokens": TOKENS}
    if "vision_config" in FAMILIES[family]:
        batch = qwen.processed([[2, (4, 6), 3], [1, (8, 2), 2, (2, 2), 3]], length=11)
        inputs = qwen.arguments(model, batch)
    batch = {name: torch.tensor(each) for name, each in batch.items()}
    labels = random_tokens(*inputs["tokens"].shape)[::-1].copy()

    options = {"max_new_tokens": 5, "eos_token_id": 0, "pad_token_id": 0}
    want = reference.generate(**batch, do_sample=False, **options)
    got = models.generate(model, **inputs, key=None, temperature=0, **options)[0]
    np.testing.assert_array_equal(got, want)

    logits = reference.double()(**batch).logits
    want = logits.log_softmax(-1).gather(-1, torch.tensor(labels)[..., None])[..., 0]
    want.sin().sum().backward()

    def loss(model):
        log_probs = linear_log_probs(model(**inputs), model.head, labels)
        return jnp.sin(log_probs).sum(), log_probs

    gradients, got = jax.jit(nnx.grad(loss, has_aux=True))(model)
    assert_close(got, want.detach())
    assert_all_close(by_name(gradients), gradients_of(reference), 1e-4)


@pytest.mark.wide(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_both_layouts_load_and_transformers_loads_a_save(family, tmp_path):
    settings = FAMILIES[family]
    reference = write_reference(settings, tmp_path / "apart")
    reference.save_pretrained(tmp_path / "stacked", save_original_format=False)
    model = models.from_pretrained(tmp_path / "apart")
    assert any(".experts.down_proj" in x for x in load_file(tmp_path / "stacked/model.safetensors"))
    assert same_weights(models.from_pretrained(tmp_path / "stacked"), model)

    models.save_pretrained(model, tmp_path / "ours")
    if not family.startswith("qwen3_5"):
        names = (load_file(tmp_path / x / "model.safetensors").keys() for x in ("ours", "apart"))
        assert next(names) == next(names)
    loaded, report = reference_class(settings).from_pretrained(
        tmp_path / "ours", output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_two_counts_of_experts_must_agree():
    with pytest.raises(ValueError, match=r"must agree\. Received 6 and 4"):
        tiny_model(**FAMILIES["mixtral"], num_experts=6)


def test_a_missing_expert_is_named(tmp_path):
    models.save_pretrained(tiny_model(**FAMILIES["mixtral"]), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.0.block_sparse_moe.experts.2.w3.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="Received none for `w3` of expert 2"):
        models.from_pretrained(tmp_path)
    save_file(
        {k: v for k, v in tensors.items() if ".experts.2." not in k and ".experts.3." not in k},
        tmp_path / "model.safetensors",
    )
    with pytest.raises(ValueError, match=r"is \(2, 74, 24\), not \(4, 74, 24\)"):
        models.from_pretrained(tmp_path)


@functools.partial(jax.jit, static_argnames="return_routing")
def call(model, tokens, **inputs):
    return model(tokens, **inputs)


@pytest.fixture(scope="module")
def model():
    return tiny_model(**FAMILIES["qwen3_moe"])


def test_a_replay_takes_the_given_experts_and_a_token_without_any_chooses(model):
    hidden, (logits, ids) = call(model, TOKENS, segment_ids=MASK, return_routing=True)
    assert (logits.shape, logits.dtype, ids.shape) == ((2, 4, 12, 8), jnp.float32, (2, 4, 12, 3))
    np.testing.assert_array_equal(ids, np.where(MASK[..., None], np.argsort(-logits)[..., :3], -1))

    def replay(ids):
        return call(model, TOKENS, segment_ids=MASK, expert_ids=ids, return_routing=True)

    assert_close(replay(ids.at[:, :, ::2].set(-1))[0], hidden)
    other = ids.at[1, 0, 5].set((ids[1, 0, 5] + 1) % 8)
    changed, routing = replay(other)
    np.testing.assert_array_equal(routing.expert_ids, other)
    assert np.argwhere(np.abs(changed - hidden).max(-1) > 1e-4).tolist() == [[0, 5]]


def test_a_packing_returns_and_replays_the_rows_routing(model):
    tokens = np.where(np.arange(12) < 3, TOKENS[0], TOKENS)
    packing = pack(tokens, length=28, segment_ids=MASK)
    ids = (tokens[..., None] + np.arange(3) + np.arange(2)[:, None, None, None]) % 8
    for inputs in ({}, {"expert_ids": ids}):
        got = call(model, packing, **inputs, return_routing=True)
        want = call(model, tokens, segment_ids=MASK, **inputs, return_routing=True)
        for each in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            assert_close(*each)


@pytest.mark.slow
def test_generate_returns_the_experts_that_it_used(model):
    mask = MASK[:, ::-1]
    options = {"max_new_tokens": 9, "eos_token_id": [*range(20)], "group_size": 2, "max_running": 3}
    tokens, is_new, log_probs, ids = models.generate(
        model, TOKENS, jax.random.key(0), segment_ids=mask, return_routing=True, **options
    )
    is_real = is_new.at[:, :12].max(mask.repeat(2, 0))
    hidden, routing = call(model, tokens, segment_ids=is_real, return_routing=True)
    was_fed = is_real & np.pad(is_real[:, 1:], ((0, 0), (0, 1)))
    np.testing.assert_array_equal(ids, np.where(was_fed[..., None], routing.expert_ids, -1))
    again = linear_log_probs(hidden, model.head, shift_labels(tokens, where=is_new))
    assert_close(log_probs, jnp.roll(again, 1, 1))


def test_routing_arguments_are_checked(model):
    with pytest.raises(ValueError, match="need a model with experts"):
        tiny_model()(TOKENS, return_routing=True)
    with pytest.raises(ValueError, match=r"which is \(2, 4, 12, 3\) here"):
        model(TOKENS, expert_ids=np.zeros((4, 12, 3), int))
    with pytest.raises(ValueError, match="below the number of experts, 8"):
        model(TOKENS, expert_ids=np.full((2, 4, 12, 3), 8))


@pytest.mark.slow
@needs_eight_devices
@pytest.mark.wide
@pytest.mark.parametrize("is_skewed", [False, True], ids=["routed", "one expert"])
@pytest.mark.parametrize(
    ("family", "kind", "sizes", "experts", "part"),
    [
        ("qwen3_moe", "Auto", {"data": 4, "sequence": 2}, ("data", "sequence"), (1, 24, 20)),
        ("qwen3_moe", "Explicit", {"data": 2, "fsdp": 2, "sequence": 2}, "data", (4, 12, 20)),
        ("qwen3_5_moe_text", "Auto", {"fsdp": 4, "tensor": 2}, ("fsdp", "tensor"), (1, 24, 20)),
    ],
)
def test_a_mesh_gives_one_devices_loss_and_gradients(
    family, kind, sizes, experts, part, is_skewed, tmp_path
):
    whole = tiny_model(**FAMILIES[family])
    models.save_pretrained(whole, tmp_path)
    tokens, ids = random_tokens(4, 32), np.full((2, 4, 32, 3), 6) if is_skewed else None

    @jax.jit
    @nnx.value_and_grad
    def step(model, tokens, ids):
        hidden, routing = model(tokens, expert_ids=ids, return_routing=True)
        return linear_log_probs(hidden, model.head, tokens).mean() + load_balancing_loss(*routing)

    want = step(whole, tokens, ids)
    roles = {"features": "fsdp", "sequence": "sequence", "heads": "tensor", "experts": experts}
    with jax.set_mesh(make_mesh(kind, **sizes)):
        split = models.from_pretrained(tmp_path, axes=Axes(batch=("data", "fsdp"), **roles))
        assert part_shape(split.layers[0].mlp.experts.gate_up_proj[...]) == part
        got = step(split, jax.device_put(tokens, jax.P(("data", "fsdp"), "sequence")), ids)
        models.save_pretrained(split, tmp_path / "again")
    assert_close(got[0], want[0])
    assert_all_close(by_name(got[1]), by_name(want[1]), 1e-4)
    assert same_weights(models.from_pretrained(tmp_path / "again"), whole)


@needs_eight_devices
@pytest.mark.slow
def test_a_new_model_on_a_mesh_samples_what_one_device_does():
    def sample(**options):
        settings = FAMILIES["qwen3_moe"] | {"initializer_range": 0.3}
        model = models.from_config(settings, rngs=nnx.Rngs(0), **options)
        return models.generate(
            model, TOKENS, jax.random.key(0), max_new_tokens=4, return_routing=True
        )

    want = sample()
    with jax.set_mesh(make_mesh("Explicit", data=4)):
        got = sample(axes=Axes(batch="data", experts="data"))
    for each in zip(got, want, strict=True):
        assert_close(*each)
