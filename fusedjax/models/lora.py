"""Gives a model LoRA adapters, saves and loads them, and gives the model without them."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx

from fusedjax._base import checks
from fusedjax._base.dtypes import wide_dtype
from fusedjax.models import families
from fusedjax.models._checkpoint import hub, weights
from fusedjax.models._checkpoint.extras import require
from fusedjax.models._checkpoint.writing import write_once
from fusedjax.models._common import sites as projections
from fusedjax.models._common.checkpoint_format import ParameterPath, dotted
from fusedjax.models._common.decoder import Decoder, check_model
from fusedjax.models._common.sharding import ModelMesh
from fusedjax.models._common.sites import HEAD, Site
from fusedjax.models._peft import exporting, loading, writing
from fusedjax.models._peft.config import AdapterConfig
from fusedjax.models._tuning import whole_modules
from fusedjax.nnx.linear import Adapter

_ALL = "all-linear"


def add_lora(
    model: Decoder,
    *,
    rank: int,
    alpha: float | None = None,
    targets: str | Sequence[str] = _ALL,
    dropout: float = 0.0,
    rank_stabilized: bool = False,
    modules_to_save: Sequence[str] = (),
    rngs: nnx.Rngs,
) -> None:
    """Adds adapters to `model`, in place. Their weights are `nnx.LoRAParam`s, and add 0 at first.

    Args:
        model: A model from `from_pretrained` or `from_config`.
        rank: The size between an adapter's two factors.
        alpha: An adapter's product is multiplied by `alpha / rank`. By default it is the rank.
        targets: `"all-linear"` is every projection and stack of experts in the decoder's layers,
            less the routers. A list gives the ends of names, such as `"q_proj"`,
            `"experts.down_proj"` or `"lm_head"`, and may hold `"all-linear"` too. Any other string
            is a regular expression for whole names, such as `r"layers\\.2\\d\\..*_proj"`.
        dropout: The share of an adapter's inputs to drop, except in experts and the head.
        rank_stabilized: Whether to multiply by `alpha / sqrt(rank)` instead, as rsLoRA does.
        modules_to_save: The ends of the names of modules to train whole, such as `"lm_head"` or
            `"input_layernorm"`. Their parameters become `nnx.LoRAParam`s, as copies in float32,
            and they get no adapters. Either name of a tied table trains that one table.
        rngs: For the first factors, and for the dropout.

    Raises:
        ValueError: If a name matches nothing or already has an adapter, or if a module to train
            whole is in 4 bits. The model is unchanged.
    """
    check_model(model)
    sites = [*projections.sites(model)]
    whole = _to_train_whole(model, sites, modules_to_save)
    matched = _chosen(sites, targets)
    chosen = [
        each
        for each in matched
        if each.weights_path not in whole and not isinstance(each.weights, nnx.LoRAParam)
    ]
    if not chosen:
        raise ValueError(
            f"`targets` must match a projection that does not train whole. Received {targets!r}, "
            f"whose matches, such as `{matched[0].name}`, are all in `modules_to_save`."
        )
    if taken := [each.name for each in chosen if not each.is_free]:
        raise ValueError(
            f"A target must be a plain projection, and `{taken[0]}` has an adapter, a wrapper, or "
            "its own `precision` or `dot_general`. Choose other `targets`, or undo that first."
        )
    make = functools.partial(Adapter, rank=rank, alpha=alpha, rank_stabilized=rank_stabilized)
    adapters = [make(x.shape, dropout=dropout if x.takes_dropout else 0, rngs=rngs) for x in chosen]
    copies = {path: jnp.array(x[...], wide_dtype(x.dtype)) for path, x in whole.items()}
    mesh = ModelMesh.for_call(model)
    for site, adapter in zip(chosen, adapters, strict=True):
        site.attach(adapter, mesh)
    for path, copy in copies.items():
        whole_modules.train(model, path, copy)


def without_adapters(model: Decoder) -> Decoder:
    """Returns the base model, which shares its arrays with `model`: a reference policy for free.

    Under `jit`, call it inside the step. A step that donates `model` invalidates an earlier result.
    """
    check_model(model)
    base = nnx.clone(model)
    for site in projections.sites(base):
        site.detach()
    whole_modules.restore(base)
    if left := [path for path, each in nnx.iter_graph(base) if isinstance(each, nnx.LoRAParam)]:
        raise ValueError(
            "An adapter must come from `add_lora` or `load_adapter`, or be a plain `nnx.LoRA` "
            f"around one projection. Received `{dotted(left[0])}`, which cannot be "
            "taken off. Keep a copy of the model from before you wrapped it."
        )
    return base


def save_adapter(
    model: Decoder, folder: str | os.PathLike[str], *, base: str | os.PathLike[str] | None = None
) -> None:
    """Writes the model's `nnx.LoRAParam`s, in float32, as an adapter that PEFT loads.

    If the save is interrupted, an adapter that was in the folder is as it was or wholly replaced.
    If the model's mesh spans several processes, they must all call this. The first one writes.

    Args:
        model: A model with adapters from `add_lora` or `load_adapter`, or with projections that
            are `nnx.LoRA` or `nnx.LoRALinear`.
        folder: A local folder. It is made if it does not exist.
        base: The Hub id or the folder that the adapter names as its base. By default it is what
            `from_pretrained` loaded, and a model from `from_config` has none.

    Raises:
        ValueError: If the model has no adapter, or one that PEFT's files cannot hold.
        FileExistsError: If the folder holds a checkpoint.
        OSError: If writing fails.
    """
    check_model(model)
    if base is not None and not isinstance(base, str | os.PathLike):
        raise TypeError(f"`base` must be a Hub id or a folder. Received {checks.describe(base)}.")
    require("safetensors", "Saving an adapter")
    folder, origin = hub.local_path(folder), model.origin
    options = {"dtype": model.dtype, "param_dtype": model.dtype, "remat": False}
    settings, tensors = exporting.export(model, families.build_abstract(origin, **options))
    settings["base_model_name_or_path"] = origin.source if base is None else os.fspath(base)
    settings["revision"] = origin.revision if base is None else None
    write = functools.partial(writing.write_adapter, folder, settings, origin.source)
    write_once(model, tensors, write)


def load_adapter(
    model: Decoder,
    folder_or_hub_id: str | os.PathLike[str],
    *,
    revision: str | None = None,
    rngs: nnx.Rngs | None = None,
) -> None:
    """Adds a LoRA adapter in PEFT's format to `model`, in place, as `nnx.LoRAParam`s in float32.

    As in PEFT, its dropout is off until you call `model.train()`.

    Args:
        model: A model with no adapters. It may have 4-bit weights, or lie on a mesh.
        folder_or_hub_id: A folder with an adapter_config.json, or an id on the Hugging Face Hub.
        revision: For a Hub id, a branch, a tag or a commit. By default the main branch.
        rngs: For the dropout. By default it is `nnx.Rngs(0)`.

    Raises:
        ValueError: Naming a setting that is not implemented, such as DoRA, or the tensors that do
            not fit the model. The model is unchanged.
        OSError: If the adapter cannot be found or downloaded.
    """
    check_model(model)
    require("safetensors", "Loading an adapter")
    source = hub.locate(folder_or_hub_id, revision)
    loading.load(model, source, AdapterConfig.read(source), nnx.Rngs(0) if rngs is None else rngs)


def _to_train_whole(model: Decoder, sites: list[Site], names: Any) -> dict[ParameterPath, Any]:
    if not isinstance(names, list | tuple | set) or not all(isinstance(x, str) for x in names):
        raise TypeError(
            f"`modules_to_save` must be a list of strings. Received {checks.describe(names)}."
        )
    if not names:
        return {}
    parameters, full_name = whole_modules.base_parameters(model), weights.full_namer(model)
    tops = model._CHECKPOINT.prefixes(model.origin.settings["model_type"])
    # transformers' whole names, since only `model.norm` tells the last norm from other `norm`s.
    owners = [(full_name(dotted(x[:-1])), x) for x in parameters if x[0] in tops]
    owners += [(HEAD, whole_modules.TABLE)] * (model.lm_head is None)
    found: dict[ParameterPath, Any] = {}
    for name in names:
        if not (paths := [path for owner, path in owners if f".{name}." in f".{owner}."]):
            known = sorted({owner.rpartition(".")[2] for owner, _ in owners})
            raise ValueError(
                f"Each of `modules_to_save` must match a module. Received {name!r}, which matches "
                f"none. This model's names end in {', '.join(known)}."
            )
        found |= {path: parameters[path] for path in paths}
    whole_modules.check_trainable(parameters, found)
    if taken := [each.name for each in sites if each.adapters and each.weights_path in found]:
        raise ValueError(
            f"A module in `modules_to_save` must have no adapter, and `{taken[0]}` has one. Leave "
            "it out, or start from `without_adapters(model)`."
        )
    return {path: each for path, each in found.items() if not isinstance(each, nnx.LoRAParam)}


def _chosen(sites: list[Site], targets: str | Sequence[str]) -> list[Site]:
    is_pattern = isinstance(targets, str) and targets != _ALL
    given = [targets] if isinstance(targets, str) else targets
    if not isinstance(given, list | tuple | set) or not all(isinstance(x, str) for x in given):
        raise TypeError(
            f"`targets` must be a string or a list of strings. Received {checks.describe(targets)}."
        )

    def matches(site: Site, target: str) -> bool:
        if target == _ALL:
            return site.is_in_layers
        is_end = f".{site.name}".endswith(f".{target}")
        return is_end or (is_pattern and re.fullmatch(target, site.name) is not None)

    for target in given or [""]:
        try:
            is_found = any(matches(each, target) for each in sites)
        except re.error as error:
            raise ValueError(f"`targets` is no regular expression: {error}. Try a list.") from error
        if not is_found:
            names = sorted({each.name.rpartition(".")[2] for each in sites})
            raise ValueError(
                f"Each of `targets` must match a projection. Received {target!r}, which matches "
                f"none. This model's names end in {', '.join(names)}."
            )
    return [site for site in sites if any(matches(site, each) for each in given)]
