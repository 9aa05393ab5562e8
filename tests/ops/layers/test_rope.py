"""RoPE's options, against float64 and against transformers."""

import jax
import numpy as np
import pytest
import torch
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5

from tests.ops.layers.problems import caller, make_problem
from tests.parity import assert_close, assert_parity

CONTEXT = {"original_max_position_embeddings": 2048}
YARN = {"rope_type": "yarn", "factor": 4.0, **CONTEXT}
SCALINGS = {
    "none": None,
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.5,
        "high_freq_factor": 16.0,
        **CONTEXT,
    },
    "yarn": YARN,
    "yarn, untruncated": YARN
    | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.5},
    "yarn, mscale": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
}


def random_positions(*shape):
    return np.random.default_rng(2).integers(64, size=shape, dtype=np.int32)


@pytest.mark.parametrize(
    ("shape", "positions", "options"),
    [
        ((7, 1, 2), (7,), {}),
        ((3, 7, 2, 8), (7,), {}),
        ((3, 7, 2, 8), (1, 7), {}),
        # A batch as long as the rows, so that mixing up the two axes keeps the shape.
        ((3, 3, 3, 2, 8), (3, 1, 3), {}),
        ((2, 3, 1, 2, 8), (1, 3, 1), {}),
        ((3, 7, 5, 19), (3, 7), {"rotary_dim": 6, "theta": 50.0}),
        ((3, 7, 2, 40), (3, 7), {"rotary_dim": 24, "scaling": YARN}),
        ((3, 7, 2, 18), (3, 7), {"sections": (2, 0, 7)}),
        ((3, 7, 2, 18), (2, 1, 7), {"sections": (6, 3), "interleave_sections": True}),
        ((3, 7, 2, 18), (4, 3, 7), {"sections": (1, 1, 4, 3), "interleave_sections": True}),
    ],
    ids=str,
)
def test_shapes_and_options(api, shape, positions, options):
    inputs, _ = make_problem("rope", shape=shape)
    constants = {"positions": random_positions(*positions)}
    actual = assert_parity(api, caller("rope", **options), inputs, constants)
    rest = options.get("rotary_dim", shape[-1])
    np.testing.assert_array_equal(np.asarray(actual["output"])[..., rest:], inputs["x"][..., rest:])


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_own_frequencies_at_far_and_negative_positions(api, dtype):
    inputs, _ = make_problem("rope")
    positions = np.random.default_rng(0).uniform(-1e6, 1e6, (2, 7)).astype(dtype)
    # Powers of two keep the angles exact, so what is tested is the sine of a large angle.
    frequencies = np.array([1, 2**-3, -(2**-7), 2**-12, 0], np.float32)
    assert_parity(api, caller("rope"), inputs, {"positions": positions, "frequencies": frequencies})


def assert_same_as_transformers(api, module, embedding, positions, **options):
    inputs, _ = make_problem("rope", shape=(2, 5, 2, 32))
    actual = assert_parity(api, caller("rope", **options), inputs, {"positions": positions})
    x = torch.from_numpy(inputs["x"]).transpose(1, 2)
    turned, _ = module.apply_rotary_pos_emb(x, x, *embedding(x, torch.from_numpy(positions)))
    assert_close(jax.device_get(actual["output"]), turned.transpose(1, 2).numpy())


def config(kind, **rope):
    return kind(
        hidden_size=64,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=8192,
        rope_parameters={"rope_type": "default", "rope_theta": 5000.0, **rope},
    )


@pytest.mark.parametrize("name", SCALINGS)
def test_llama(api, name):
    scaling = SCALINGS[name]
    embedding = llama.LlamaRotaryEmbedding(config(llama.LlamaConfig, **scaling or {}))
    options = {"theta": 5000.0, "scaling": scaling}
    assert_same_as_transformers(api, llama, embedding, random_positions(2, 5), **options)


def test_qwen2_vl(api):
    settings = config(qwen2_vl.Qwen2VLTextConfig, mrope_section=[4, 7, 5])
    embedding = qwen2_vl.Qwen2VLRotaryEmbedding(settings)
    options = {"theta": 5000.0, "sections": [4, 7, 5]}
    assert_same_as_transformers(api, qwen2_vl, embedding, random_positions(3, 2, 5), **options)


@pytest.mark.parametrize("sections", [[3, 3, 2], [5, 2, 1]], ids=str)
def test_qwen3_5(api, sections):
    rope = {"mrope_section": sections, "mrope_interleaved": True, "partial_rotary_factor": 0.5}
    embedding = qwen3_5.Qwen3_5TextRotaryEmbedding(config(qwen3_5.Qwen3_5TextConfig, **rope))
    options = {"theta": 5000.0, "rotary_dim": 16, "sections": sections, "interleave_sections": True}
    assert_same_as_transformers(api, qwen3_5, embedding, random_positions(3, 2, 5), **options)
