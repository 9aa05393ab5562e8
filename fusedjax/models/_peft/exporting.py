"""Describes a model's adapters as PEFT's config and tensors."""

import collections
import functools
import re
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
from flax import nnx

from fusedjax.models._checkpoint import experts, weights
from fusedjax.models._checkpoint.matching import listed
from fusedjax.models._checkpoint.weights import PendingTensor
from fusedjax.models._common.checkpoint_format import ExpertNames, ParameterPath, dotted
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.sharding import on_host, parameters_of
from fusedjax.models._common.sites import HEAD, Site, StackSite, sites
from fusedjax.models._peft import factors
from fusedjax.models._peft.factors import PREFIX
from fusedjax.models._tuning import whole_modules
from fusedjax.models._tuning.whole_modules import HEAD_KERNEL, TABLE
from fusedjax.nnx.linear import Adapter


def export(model: Decoder, template: Decoder) -> tuple[dict[str, Any], dict[str, PendingTensor]]:
    """Returns the settings and the tensors, if they fit the abstract base, `template`."""
    full_name = weights.full_namer(template)
    shapes = {each.name: each.shape for each in sites(template)}
    adapted = [x for x in sites(model) if x.adapters and shapes.get(x.name) == x.shape]
    whole, modules = _whole_parameters(model, template, adapted)
    held = [x for site in adapted for each in site.adapters for x in (each.lora_a, each.lora_b)]
    _check_all_saved(model, {*map(id, held), *map(id, whole.values())})
    if not adapted:
        raise ValueError(
            "`model` must have an adapter to save, and has none. Call `add_lora` first, or save "
            "the whole model with `save_pretrained`."
        )

    tensors = {}
    expert_names = model._CHECKPOINT.expert_names(model.origin.settings["model_type"])
    names = {each.name for each in adapted}
    for site in adapted:
        module = site.name
        if isinstance(site, StackSite):
            # PEFT wraps the experts once for each stack, and for the first stack first.
            module = module.rpartition(".")[0]
            is_inner = site.path[-1] == experts.STACKS[0] and f"{module}.down_proj" in names
            module += ".base_layer" * is_inner
        alternates = expert_names.alternates and site.path[-1] == experts.STACKS[0]
        for at, shape in enumerate(factors.stored_shapes(site.shape, _rank(site))):
            fetch = functools.partial(_factor, site.adapters, at, alternates)
            tensors[f"{full_name(module)}.lora_{'AB'[at]}.weight"] = _pending(shape, fetch)
    stays_tied = model.lm_head is None and TABLE in whole
    # Both names, so that a reader that does not tie the two still gets the right head.
    for path in [*whole, *[HEAD_KERNEL] * stays_tied]:
        own = path if path in whole else TABLE
        name = full_name(model._CHECKPOINT.short_name(path))
        fetch = functools.partial(_whole, name, expert_names, own, whole[own][...])
        tensors[name] = _pending(whole[own].shape, fetch)

    settings: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none"}
    settings |= {"inference_mode": True} | _sizes(adapted) | _dropout(adapted)
    settings |= _targets(template, adapted, [*modules, *[HEAD] * stays_tied])
    settings |= {"ensure_weight_tying": True} if stays_tied else {}
    return settings, {PREFIX + name: tensor for name, tensor in tensors.items()}


def _whole_parameters(
    model: Decoder, template: Decoder, adapted: list[Site]
) -> tuple[dict[ParameterPath, Any], list[str]]:
    """Returns every parameter of the modules that train whole, and the outermost of those."""
    shapes = {path: each.shape for path, each in parameters_of(template)}
    shapes.setdefault(HEAD_KERNEL, shapes[TABLE][::-1])
    parameters = whole_modules.base_parameters(model)
    parameters = {path: x for path, x in parameters.items() if shapes.get(path) == x.shape}
    owners = {path[:-1] for path, each in parameters.items() if isinstance(each, nnx.LoRAParam)}

    def is_within(path: ParameterPath) -> bool:
        return any(path[:depth] in owners for depth in range(len(path)))

    whole = {path: each for path, each in parameters.items() if is_within(path)}
    whole_modules.check_trainable(parameters, whole)
    if both := [each.name for each in adapted if each.weights_path in whole]:
        raise ValueError(
            f"In PEFT, a module trains whole or has adapters. `{both[0]}` does both. Merge it "
            "with `save_pretrained`, or save the whole state with Orbax."
        )
    return whole, [dotted(each) for each in owners if not is_within(each)]


def _check_all_saved(model: Decoder, saved: set[int]) -> None:
    trained = (pair for pair in parameters_of(model) if isinstance(pair[1], nnx.LoRAParam))
    if extra := [dotted(path) for path, each in trained if id(each) not in saved]:
        raise ValueError(
            f"A PEFT adapter has no place for these parameters: {listed(extra)}. It holds those "
            "of `add_lora`, and of an `nnx.LoRA` or `nnx.LoRALinear` in place of one of the "
            "model's projections. Save others with Orbax."
        )


def _rank(site: Site) -> int:
    return sum(each.lora_a.shape[-1] for each in site.adapters)


def _whole(name: str, names: ExpertNames, path: ParameterPath, values: Any) -> np.ndarray:
    return experts.as_stored(name, names, weights.stored_values(path, values))


def _factor(adapters: list[Any], at: int, alternates: bool) -> np.ndarray:
    """Several adapters on one projection lie side by side, and have their scales multiplied in."""
    if at == 0:
        parts = [on_host(each.lora_a[...]) for each in adapters]
        return factors.stored_first(np.concatenate(parts, -1, dtype=np.float32))
    scales = [getattr(each, "scale", 1) if adapters[1:] else 1 for each in adapters]
    parts = [on_host(each.lora_b[...]).astype(np.float32) for each in adapters]
    second = np.concatenate([*map(np.multiply, parts, scales)], -2)
    return factors.stored_second(experts.alternating(second) if alternates else second)


def _pending(shape: tuple[int, ...], fetch: Callable[[], np.ndarray]) -> PendingTensor:
    dtype = np.dtype(np.float32)
    size = dtype.itemsize * int(np.prod(shape))
    return PendingTensor(size, dtype, lambda: np.ascontiguousarray(fetch(), dtype))


def _sizes(adapted: list[Site]) -> dict[str, Any]:
    """Returns the commonest rank and alpha, and patterns for the others."""
    alone = {x.name: x.adapter for x in adapted if x.adapters == [x.adapter]}
    is_stabilized = all(x.name in alone and x.adapters[0].rank_stabilized for x in adapted)
    ranks: dict[str, float] = {}
    alphas: dict[str, float] = {}
    for site in adapted:
        key, rank, adapter = re.escape(_target(site)), _rank(site), alone.get(site.name)
        if adapter is None:
            alpha: float = rank
        else:
            is_as_given = adapter.rank_stabilized == is_stabilized
            alpha = adapter.alpha if is_as_given else adapter.scale * rank
        ranks[key], alphas[key] = rank, int(alpha) if alpha == int(alpha) else alpha
    r, alpha = (collections.Counter(x.values()).most_common(1)[0][0] for x in (ranks, alphas))
    return {
        "r": r,
        "lora_alpha": alpha,
        "use_rslora": is_stabilized,
        "rank_pattern": {key: value for key, value in ranks.items() if value != r},
        "alpha_pattern": {key: value for key, value in alphas.items() if value != alpha},
    }


def _dropout(adapted: list[Site]) -> dict[str, Any]:
    held = (each for site in adapted if site.takes_dropout for each in site.adapters)
    rates = {each.dropout if isinstance(each, Adapter) else 0.0 for each in held} or {0.0}
    if len(rates) == 1 and not (any(rates) and any(map(_is_parameter, adapted))):
        return {"lora_dropout": rates.pop()}
    warnings.warn(
        f"Saving `lora_dropout` as 0, not {' and '.join(map(str, sorted(rates)))}: PEFT takes one "
        "rate, and none beside adapters on experts or routers. It matters only to more training.",
        stacklevel=4,
    )
    return {"lora_dropout": 0.0}


def _targets(template: Decoder, adapted: list[Site], whole: list[str]) -> dict[str, Any]:
    full_name = weights.full_namer(template)
    paths = [path for path, _ in parameters_of(template)]
    modules = {HEAD, *(dotted(path[:depth]) for path in paths for depth in range(1, len(path)))}
    # PEFT takes a module's name that fits an expert's projection to mean the stack as well.
    stacks = {name for name in modules if name.endswith(".experts")}
    modules |= {f"{x}.{y}_proj" for x in stacks for y in ("gate", "up", "down")}
    parameters = set(map(template._CHECKPOINT.short_name, paths))

    # Such as those of a vision tower that we do not run, but that PEFT would adapt
    unused = {
        ".".join(steps[:depth])
        for steps in (each.name.split(".") for each in template.origin.carried)
        for depth in range(2, len(steps))
        if not steps[depth - 1].isdigit()
    } - {*map(full_name, modules)}

    def ends(chosen: Iterable[str], among: Iterable[str], least: int = 1) -> list[str]:
        return _ends({*map(full_name, chosen)}, [*map(full_name, among), *unused], least)

    as_modules = [_target(each) for each in adapted if not _is_parameter(each)]
    as_parameters = [_target(each) for each in adapted if _is_parameter(each)]
    settings: dict[str, Any] = {"target_modules": ends(as_modules, modules)}
    # Only where they are needed, since an older PEFT does not know every key.
    if as_parameters:
        settings["target_parameters"] = ends(as_parameters, parameters, least=2)
    return settings | {"modules_to_save": ends(whole, modules) or None}


def _ends(chosen: Collection[str], among: Iterable[str], least: int) -> list[str]:
    """Returns the shortest ends of the chosen names that no other name has."""

    def ends_of(name: str) -> list[str]:
        steps = name.split(".")
        starts = range(len(steps) - least, -1, -1)
        return [".".join(steps[at:]) for at in starts if not steps[at].isdigit()]

    taken = {end for name in among if name not in chosen for end in ends_of(name)}
    return sorted({next(end for end in ends_of(name) if end not in taken) for name in chosen})


def _is_parameter(site: Site) -> bool:
    """In transformers, neither a stack nor a router is a linear layer."""
    return isinstance(site, StackSite) or site.is_bare_router


def _target(site: Site) -> str:
    return site.name + ".weight" * site.is_bare_router
