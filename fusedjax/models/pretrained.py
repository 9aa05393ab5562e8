"""The public ways to build, load and save a model."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from fusedjax._base import axes as named
from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._runtime import default_device as hardware
from fusedjax.models import families
from fusedjax.models._checkpoint import companions, hub, matching, reading, weights, writing
from fusedjax.models._checkpoint.extras import require
from fusedjax.models._checkpoint.staging import list_files
from fusedjax.models._common.adapters import is_quantized
from fusedjax.models._common.decoder import Decoder, check_model
from fusedjax.models._common.layers import remat as recomputing
from fusedjax.models._common.layers.remat import Remat
from fusedjax.models._common.origin import OriginalFiles
from fusedjax.models._common.sharding import ModelMesh
from fusedjax.models._common.sites import sites
from fusedjax.models._peft import loading
from fusedjax.models._peft.config import AdapterConfig
from fusedjax.models._tuning import four_bit, whole_modules
from fusedjax.ops.linear.float8 import checked_dtype


def from_config(
    config: Mapping[str, Any],
    *,
    rngs: nnx.Rngs,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    quantize: str | None = None,
    matmul_dtype: DTypeLike | None = None,
    remat: Remat = False,
    axes: Axes | None = None,
) -> Decoder:
    """Returns a model with random weights.

    Args:
        config: What a Hugging Face config.json holds.
        rngs: The source of the weights.
        dtype: As in `from_pretrained`.
        param_dtype: As in `from_pretrained`.
        quantize: As in `from_pretrained`. A config with bitsandbytes' NF4 settings implies it.
        matmul_dtype: As in `from_pretrained`.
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
        origin = OriginalFiles(json.dumps(dict(config), sort_keys=True))
    except TypeError as error:
        raise TypeError(
            f"`config` must hold only what JSON can. {error}. Use Python's own numbers and strings."
        ) from error
    options, axes = _options(dtype, param_dtype, quantize, remat), named.check(axes)
    family, matmul_dtype = families.model_class(origin.settings), checked_dtype(matmul_dtype)
    if not quantize and not family._CONFIG.from_settings(origin.settings).is_quantized:
        return _with_matmul_dtype(family(origin, **options, axes=axes, rngs=rngs), matmul_dtype)
    options = _options(dtype, param_dtype, "nf4", remat)
    model = family(origin, **options, axes=axes, defers=True, rngs=rngs)
    four_bit.draw(model, ModelMesh.of(axes))
    return _with_matmul_dtype(model, matmul_dtype)


def from_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    quantize: str | None = None,
    matmul_dtype: DTypeLike | None = None,
    remat: Remat = False,
    axes: Axes | None = None,
) -> Decoder:
    """Loads a Llama, Mistral, Qwen, Gemma, gpt-oss, Olmo, Phi or SmolLM. Needs `[models]`.

    Args:
        folder_or_hub_id: A folder with config.json and safetensors weights, or an id on the
            Hugging Face Hub, such as `"HuggingFaceTB/SmolLM2-135M-Instruct"`. Weights that
            bitsandbytes quantised to NF4 stay in 4 bits. A PEFT adapter is loaded with its base.
        revision: For a Hub id, a branch, a tag or a commit. By default the main branch.
        dtype: What the model computes in. By default bfloat16 on accelerators that have it,
            and float32 on older GPUs and on a CPU.
        param_dtype: What the parameters are held in. By default float32, since most small Adam
            steps vanish in bfloat16. Beside 4-bit weights, the default is `dtype`.
        quantize: `"nf4"` rounds the projections and experts of the decoder's layers to 4 bits, a
            tensor at a time. They cannot be trained, but they take adapters. The routers stay as
            they are, and so does a projection whose inputs are no multiple of 64.
        matmul_dtype: `jnp.float8_e4m3fn` runs the projections and experts of the decoder's layers
            in float8, in both passes and in `generate`. The parameters, the head and the routers
            stay as they are.
        remat: Whether to recompute each layer in the backward pass, to save memory. `True` and
            `"layers"` keep the layers' inputs on the device, and `"offload"` in host memory.
        axes: Which axes of a mesh split the tokens and the parameters. Each device reads only its
            own part of the checkpoint. The model and its `head` remember this.

    Raises:
        ValueError: Naming a setting that is not implemented, or a tensor that is missing,
            unexpected or of the wrong shape, or a size that the mesh cannot split. Also for a URL.
        OSError: If the checkpoint cannot be found or downloaded.
    """
    options = _options(dtype, param_dtype, quantize, remat)
    mesh, matmul_dtype = ModelMesh.of(named.check(axes)), checked_dtype(matmul_dtype)
    require("safetensors", "Loading a checkpoint")
    given = hub.locate(folder_or_hub_id, revision)
    adapter = AdapterConfig.read(given) if given.has(reading.ADAPTER_CONFIG) else None
    source = given if adapter is None else _base_of(given, adapter)
    # This also refuses a model that is not implemented, before its weights are downloaded.
    if families.read_config(reading.read_settings(source.folder)).is_quantized:
        options = _options(dtype, param_dtype, "nf4", remat)
    folder = source.with_weights()
    origin = reading.read_origin(folder)
    files = companions.overlaid(origin.companions, list_files(given.folder) if adapter else {})
    origin = dataclasses.replace(
        origin, companions=files, source=source.name, revision=source.revision
    )
    family = families.model_class(origin.settings)
    origin, tensors = matching.match(family, origin, reading.read_tensors(folder))
    model = families.build_abstract(origin, **options)
    model.set_attributes(axes=axes)
    mesh = None if mesh is None else mesh.with_devices()
    weights.load_weights(model, tensors, mesh, quantizes=quantize is not None)
    if adapter is not None:
        loading.load(model, given, adapter, nnx.Rngs(0))
    return _with_matmul_dtype(model, matmul_dtype)


def save_pretrained(
    model: Decoder, folder: str | os.PathLike[str], *, dtype: DTypeLike | None = None
) -> None:
    """Writes a checkpoint that `from_pretrained` and transformers load. Needs the `models` extra.

    LoRA adapters are merged into the saved weights, 4-bit weights are unpacked, and the model is
    not changed. The tokenizer, the other files and any unused tensors that the model was loaded
    with are saved too. If the save is interrupted, a checkpoint that was in the folder is as it
    was or wholly replaced.

    If the model's mesh spans several processes, they must all call this. The first one writes.

    Args:
        model: A model from `from_pretrained` or `from_config`.
        folder: A local folder. It is made if it does not exist.
        dtype: What to store the parameters in. By default, what the model holds them in, but no
            more than 16 bits if it has 4-bit weights. Pass float32 to keep a LoRA update that is
            too small for a 16-bit base.

    Raises:
        ValueError: If the model has layers or parameters that the checkpoint cannot hold.
        FileExistsError: If the folder holds another architecture, 4-bit weights or a PEFT adapter.
        OSError: If writing fails.
    """
    check_model(model)
    require("safetensors", "Saving a checkpoint")
    folder, origin = hub.local_path(folder), model.origin
    if model.tied_head_lora is not None or whole_modules.is_untied(model):
        corrections = json.loads(origin.corrections_json) | {"tie_word_embeddings": False}
        origin = dataclasses.replace(origin, corrections_json=json.dumps(corrections))
    template = families.build_abstract(origin, **_options(jnp.float32, None, None, remat=False))
    if dtype is None and is_quantized(model):
        dtype = jnp.float16 if model.embed_tokens.param_dtype == jnp.float16 else jnp.bfloat16
    stored = None if dtype is None else _float_dtype("dtype", dtype, is_on_host=True)
    tensors = weights.export_weights(model, template, stored)
    widest = functools.reduce(jnp.promote_types, {each.dtype for each in tensors.values()})
    settings = json.loads(origin.config_json)
    model._CHECKPOINT.update_saved(settings, template.config, widest.name)
    for each in origin.carried:
        tensors[each.name] = weights.PendingTensor(len(each.data), each.dtype, each.read)

    def write(tensors: writing.Tensors) -> None:
        writing.check_replaceable(folder, origin, template.config, families.read_config)
        writing.check_keeps_towers(folder, origin, model._CHECKPOINT.towers)
        writing.write_checkpoint(folder, settings, tensors, origin)

    writing.write_once(model, tensors, write)


def _base_of(adapter: hub.Source, config: AdapterConfig) -> hub.Source:
    """As in transformers, a checkpoint beside an adapter is its base only in a local folder."""
    if adapter.hub_id is None and adapter.has(reading.CONFIG):
        return adapter
    fix = "Load the base with `from_pretrained`, and then call `load_adapter`."
    if not (name := config.base_model_name_or_path):
        raise ValueError(
            f"A PEFT adapter must name its base to be loaded alone, and {adapter.name} has no "
            f"`base_model_name_or_path`. {fix}"
        )
    try:
        return hub.locate(name, None if hub.local_path(name).is_dir() else config.revision)
    except OSError as error:
        raise type(error)(
            f"The base of the adapter {adapter.name} cannot be found. {error} {fix}"
        ) from error


def _with_matmul_dtype(model: Decoder, matmul_dtype: Any) -> Decoder:
    for site in () if matmul_dtype is None else sites(model):
        if site.takes_float8:
            site.set_matmul_dtype(matmul_dtype)
    return model


def _options(
    dtype: DTypeLike | None, param_dtype: DTypeLike | None, quantize: str | None, remat: Remat
) -> dict[str, Any]:
    recomputing.check(remat)
    checks.one_of("quantize", quantize, (None, "nf4"))
    dtype = hardware.default_dtype() if dtype is None else _float_dtype("dtype", dtype)
    if param_dtype is None:
        # What lies beside 4-bit weights is frozen, and needs no more bits than it computes in.
        param_dtype = dtype if quantize else jnp.float32
    return {"dtype": dtype, "param_dtype": _float_dtype("param_dtype", param_dtype), "remat": remat}


def _float_dtype(name: str, value: Any, is_on_host: bool = False) -> np.dtype:
    try:
        dtype = None if value is None else jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype.name not in ("float16", "bfloat16", "float32", "float64"):
        raise TypeError(
            f"`{name}` must be jnp.float16, jnp.bfloat16, jnp.float32 or jnp.float64. "
            f"Received {value!r}."
        )
    if not is_on_host and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"`{name}` can be float64 only under `jax.enable_x64(True)`. Turn it on.")
    return dtype
