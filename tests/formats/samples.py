"""Tiny things that a user would save. `python samples.py FOLDER` writes a release's fixtures.

It uses only public names, so it runs with any release on the path.
"""

import dataclasses
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

import fusedjax
import fusedjax.linen
import fusedjax.nnx
from fusedjax import models

IMAGE = 27
_TEXT = {
    "vocab_size": 29,
    "hidden_size": 12,
    "intermediate_size": 10,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}
CONFIGS = {
    # Of the Llama family, this has the most kinds of parameter.
    "qwen3": _TEXT | {"model_type": "qwen3", "attention_bias": True},
    "qwen3_5": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "image_token_id": IMAGE,
        "video_token_id": IMAGE + 1,
        "text_config": _TEXT
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 4,
            "linear_value_head_dim": 6,
            "rope_parameters": {"partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]},
        },
        "vision_config": {
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 6,
            "num_heads": 2,
            "patch_size": 2,
            "num_position_embeddings": 9,
        },
    },
}


def _wave(*shape):
    return np.sin(np.arange(np.prod(shape), dtype=np.float32) ** 2 % 97).reshape(shape)


def log_probs(model):
    """Returns those of one row's next tokens. A model with a tower gets an image too."""
    tokens, vision = np.array([[3, 1, IMAGE, IMAGE, 4, 15, 9, 26]]), None
    if hasattr(model, "visual"):
        image = {"pixel_values": _wave(8, 24), "image_grid_thw": np.array([[1, 2, 4]])}
        vision = models.prepare_vision(image | {"input_ids": tokens}, patch_budget=8, model=model)

    @jax.jit
    def run(model, vision):
        hidden = model(tokens, vision=vision)
        return fusedjax.linear_log_probs(hidden[:, :-1], model.head, tokens[:, 1:])

    return np.asarray(run(model, vision))


def distillation_loss(teacher):
    """Returns a fixed student's loss against `teacher`."""
    objective = fusedjax.objectives.jsd(temperature=2.0)
    loss, _ = fusedjax.linear_distillation_loss(_wave(3, 5), _wave(5, 29), teacher, None, objective)
    return float(loss)


def parameter_shapes(module):
    """Returns an NNX module's parameters by dotted name, as a checkpoint of its state has them."""
    flat = nnx.to_flat_state(nnx.state(module, nnx.Param))
    return {".".join(map(str, path)): list(each.shape) for path, each in flat}


def layer_shapes():
    """Returns the parameters of each public layer."""
    ours, linen, biased = fusedjax.nnx, fusedjax.linen, {"use_bias": True}
    in_nnx = {
        "GatedDeltaNet": lambda **rngs: ours.GatedDeltaNet(8, num_key_heads=2, key_dim=4, **rngs),
        "GatedMLP": lambda **rngs: ours.GatedMLP(8, 6, **biased, **rngs),
        "GroupNorm": lambda **rngs: ours.GroupNorm(8, 2, **rngs),
        "LMHead": lambda **rngs: ours.LMHead(8, 29, **biased, **rngs),
        "LayerNorm": lambda **rngs: ours.LayerNorm(8, **rngs),
        "RMSNorm": lambda **rngs: ours.RMSNorm(8, **rngs),
    }
    in_linen = {
        "GatedMLP": linen.GatedMLP(8, 6, **biased),
        "GroupNorm": linen.GroupNorm(2),
        "LMHead": linen.LMHead(29, **biased),
        "LayerNorm": linen.LayerNorm(),
        "RMSNorm": linen.RMSNorm(),
    }
    shapes = {}
    for name, make in in_nnx.items():
        layer = nnx.eval_shape(lambda make=make: make(rngs=nnx.Rngs(0)))
        shapes[f"nnx.{name}"] = parameter_shapes(layer)
    for name, layer in in_linen.items():
        variables = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((1, 3, 8)))
        flat = traverse_util.flatten_dict(variables, sep=".")
        shapes[f"linen.{name}"] = {path: list(each.shape) for path, each in flat.items()}
    return shapes


def write(folder):
    shapes, results, rng = layer_shapes(), {}, np.random.default_rng(0)
    for name, config in CONFIGS.items():
        model = nnx.eval_shape(lambda config=config: models.from_config(config, rngs=nnx.Rngs(0)))
        for _, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
            parameter.set_value(jnp.asarray(rng.normal(0, 0.5, parameter.shape), jnp.float32))
        models.save_pretrained(model, folder / name)
        shapes[name], results[name] = parameter_shapes(model), log_probs(model).tolist()
    teacher = fusedjax.linear_top_k(_wave(3, 7), _wave(7, 29), 4, temperature=2.0)
    np.savez(folder / "teacher.npz", **dataclasses.asdict(teacher))
    results["teacher"] = distillation_loss(teacher)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "shapes.json").write_text(json.dumps(shapes, indent=1) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
