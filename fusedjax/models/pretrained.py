"""The public ways to build, load and save a model."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from fusedjax._core import axes as named
from fusedjax._core import checks
from fusedjax._core.axes import Axes
from fusedjax.models import families, hardware, hub, reading, weights, writing
from fusedjax.models.decoder import Decoder
from fusedjax.models.extras import require
from fusedjax.models.llama_config import LlamaConfig
from fusedjax.models.one_writer import write_once
from fusedjax.models.origin import Origin
from fusedjax.models.sharding import ModelMesh, parameters_of


def from_config(
    config: Mapping[str, Any],
    *,
    rngs: nnx.Rngs,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike = jnp.float32,
    remat: bool = False,
    axes: Axes | None = None,
) -> Decoder:
    """Returns a model with random weights.

    Args:
        config: What a Hugging Face config.json holds.
        rngs: The source of the weights.
        dtype: As in `from_pretrained`.
        param_dtype: As in `from_pretrained`.
        remat: As in `from_pretrained`.
        axes: As in `from_pretrained`. The weights are those that one device would get.

    Examples:
        >>> config = {
        ...     "model_type": "llama",
        ...     "vocab_size": 100,
        ...     "hidden_size": 16,
        ...     "intermediate_size": 16,
        ...     "num_hidden_layers": 1,
        ...     "num_attention_heads": 2,
        ... }
        >>> model = from_config(config, rngs=nnx.Rngs(0))
        >>> model(jnp.array([[5, 6, 7]])).shape, model.head.vocab_size
        ((1, 3, 16), 100)
    """
    if not isinstance(config, Mapping):
        raise TypeError(
            f"`config` must be a dictionary. Received {checks.describe(config)}. Read a "
            "config.json with `json.load`, or call `.to_dict()` on a transformers config."
        )
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(
            f"`rngs` must be an `nnx.Rngs`. Received {checks.describe(rngs)}. "
            "Pass `nnx.Rngs(seed)`."
        )
    try:
        origin = Origin(json.dumps(dict(config), sort_keys=True))
    except TypeError as error:
        raise TypeError(
            f"`config` must hold only what JSON can. {error}. Use Python's own numbers and strings."
        ) from error
    return families.build(
        origin, **_options(dtype, param_dtype, remat), axes=named.check(axes), rngs=rngs
    )


def from_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike = jnp.float32,
    remat: bool = False,
    axes: Axes | None = None,
) -> Decoder:
    """Loads a Llama, Mistral, Qwen2, Qwen3 or Qwen3.5 checkpoint. Needs the `models` extra.

    Args:
        folder_or_hub_id: A folder with config.json and safetensors weights, or an id on the
            Hugging Face Hub, such as `"HuggingFaceTB/SmolLM2-135M-Instruct"`.
        dtype: What the model computes in. By default bfloat16 on accelerators that have it,
            float16 on older GPUs, and float32 on a CPU.
        param_dtype: What the parameters are held in. Most small Adam steps vanish in bfloat16.
        remat: Whether to recompute each layer in the backward pass, to save memory.
        axes: Which axes of a mesh split the tokens and the parameters. Each device reads only its
            own part of the checkpoint. The model and its `head` remember this.

    Raises:
        ValueError: Naming a setting that is not implemented, or a tensor that is missing,
            unexpected or of the wrong shape, or a size that the mesh cannot split.
        OSError: If the checkpoint cannot be found or downloaded.
    """
    options = _options(dtype, param_dtype, remat)
    mesh = ModelMesh.of(named.check(axes))
    require("safetensors", "Loading a checkpoint")
    folder = hub.locate(folder_or_hub_id, check=_read_config)
    model = _abstract_model(reading.read_origin(folder), options)
    model.set_attributes(axes=axes)
    shardings = None if mesh is None else _shardings(model, mesh.with_devices())
    weights.load_weights(model, reading.read_tensors(folder), shardings)
    return model


def save_pretrained(model: Decoder, folder: str | os.PathLike[str]) -> None:
    """Writes a checkpoint that `from_pretrained` and transformers load. Needs the `models` extra.

    LoRA adapters are merged into the saved weights, and the model is not changed. The tokenizer
    that the model was loaded with is saved too. If the save is interrupted, a checkpoint that was
    in the folder is either as it was or wholly replaced. Other files there are left alone.

    If the model's mesh spans several processes, they must all call this. The first one writes.

    Args:
        model: A model from `from_pretrained` or `from_config`.
        folder: Where to write. It is made if it does not exist.

    Raises:
        ValueError: If the model has layers or parameters that the checkpoint cannot hold.
        FileExistsError: If the folder has a config.json that describes another architecture.
    """
    if not isinstance(model, Decoder):
        raise TypeError(
            "`model` must come from `from_pretrained` or `from_config`. Received "
            f"{checks.describe(model)}. Call `save_pretrained(model, folder)`, after `nnx.merge` "
            "if you split the model."
        )
    require("safetensors", "Saving a checkpoint")
    folder = Path(folder).expanduser()
    template = _abstract_model(model.origin, _options(jnp.float32, jnp.float32, remat=False))
    tensors = weights.export_weights(model, template)

    settings = model.origin.settings
    settings["architectures"] = [model.config.architecture]
    # transformers casts the weights to this as it loads them. Older versions read `torch_dtype`.
    dtype = jnp.result_type(*{tensor.dtype for tensor in tensors.values()})
    settings["dtype"] = settings["torch_dtype"] = dtype.name

    def write(tensors: dict[str, weights.PendingTensor]) -> None:
        _check_replaceable(folder, model.config)
        writing.write_checkpoint(folder, settings, tensors, dict(model.origin.companions))

    write_once(model, tensors, write)


def _shardings(model: Decoder, mesh: ModelMesh) -> dict[Any, jax.sharding.NamedSharding]:
    rules = model._rules(mesh)
    return {
        path: mesh.sharding(mesh.parameter_dims(rules, path, parameter.shape))
        for path, parameter in parameters_of(model)
    }


def _abstract_model(origin: Origin, options: dict[str, Any]) -> Decoder:
    return nnx.eval_shape(lambda: families.build(origin, **options, rngs=nnx.Rngs(0)))


def _read_config(folder: Path) -> LlamaConfig:
    return families.read_config(reading.read_origin(folder).settings)


def _check_replaceable(folder: Path, config: LlamaConfig) -> None:
    """Refuses to replace a config that the new weights would be wrong under, even briefly."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"`folder` must be a folder. Received the file {folder}.")
    if not (folder / reading.CONFIG).exists():
        return
    try:
        old = _read_config(folder)
    except ValueError:
        difference = "is not the config of a supported model"
    else:
        if old == config:
            return
        names = [field.name for field in dataclasses.fields(config) if field.compare]
        changed = [name for name in names if getattr(old, name, None) != getattr(config, name)]
        difference = f"differs in {', '.join(changed)}"
    raise FileExistsError(
        f"A save replaces only a checkpoint of the same architecture. {folder / reading.CONFIG} "
        f"{difference}. Save to another folder, or delete that file first."
    )


def _options(dtype: DTypeLike | None, param_dtype: DTypeLike, remat: bool) -> dict[str, Any]:
    if not isinstance(remat, bool):
        raise TypeError(f"`remat` must be True or False. Received {checks.describe(remat)}.")
    return {
        "dtype": hardware.default_dtype() if dtype is None else _float_dtype("dtype", dtype),
        "param_dtype": _float_dtype("param_dtype", param_dtype),
        "remat": remat,
    }


def _float_dtype(name: str, value: Any) -> np.dtype:
    try:
        dtype = None if value is None else jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype.name not in ("float16", "bfloat16", "float32", "float64"):
        raise TypeError(
            f"`{name}` must be jnp.float16, jnp.bfloat16, jnp.float32 or jnp.float64. "
            f"Received {value!r}."
        )
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"`{name}` can be float64 only under `jax.enable_x64(True)`. Turn it on.")
    return dtype
