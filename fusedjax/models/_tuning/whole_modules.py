"""Modules that train whole beside the adapters, as PEFT's `modules_to_save` do.

Their parameters become `nnx.LoRAParam`s where they stand, so the forward pass and a mesh's rules
need not know of them. The model's `originals` keep what they replaced.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx

from fusedjax.models._common.checkpoint_format import Constant, ParameterPath, dotted
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.sharding import parameters_of
from fusedjax.models._common.sites import HEAD, linear_of
from fusedjax.nnx.linear import FourBit

TABLE, HEAD_KERNEL = ("embed_tokens", "embedding"), (HEAD, "kernel")


class Original(nnx.Variable):
    """The base's value of a parameter. It is no `nnx.Param`, so it gets no gradient."""


class Originals(nnx.Module):
    """Holds each `Original` under its parameter's dotted path.

    Attributes:
        was_tied: Whether the base has no `lm_head` of its own, though the model now has.
    """

    def __init__(self) -> None:
        self.was_tied = False


def base_parameters(model: Decoder) -> dict[ParameterPath, Any]:
    """Returns each `nnx.Param` and `FourBit`, at the path that it has with no `nnx.LoRA` around."""
    found: dict[ParameterPath, Any] = {}
    for path, parameter in parameters_of(model):
        owner = _module_at(model, path[:-1])
        path, held = (path[:-1], owner) if isinstance(owner, FourBit) else (path, parameter)
        found[tuple(step for step in path if step != "base_module")] = held
    return found


def check_trainable(parameters: dict[ParameterPath, Any], paths: Iterable[ParameterPath]) -> None:
    for path in paths:
        if isinstance(parameters.get(path), FourBit):
            raise ValueError(
                f"4-bit weights cannot be trained. `modules_to_save` includes `{dotted(path)}`, "
                "which is in 4 bits. Give it an adapter instead, or load the model unquantised."
            )


def train(model: Decoder, path: ParameterPath, value: jax.Array) -> None:
    """Puts `value` in a parameter's place. It must be an array of its own, which a step donates."""
    owner = _module_at(model, path[:-1])
    old = getattr(owner, path[-1])
    setattr(_originals(model), dotted(path), Original(old.get_value()))
    setattr(owner, path[-1], (Constant if isinstance(old, Constant) else nnx.LoRAParam)(value))


def untie(model: Decoder, kernel: nnx.Param) -> None:
    """Gives a tied model a head of its own, until `restore`."""
    _originals(model).was_tied = True
    model.lm_head = nnx.data(linear_of(kernel, None, dtype=model.dtype))


def is_untied(model: Decoder) -> bool:
    return model.originals is not None and model.originals.was_tied


def base_dtype(model: Decoder, path: ParameterPath) -> Any:
    """Returns the dtype that a parameter had before it trained whole, or else `None`."""
    if path == HEAD_KERNEL and model.config.tie_word_embeddings:
        return getattr(model.originals, dotted(TABLE), model.embed_tokens.embedding).dtype
    original = getattr(model.originals, dotted(path), None)
    return None if original is None else original.dtype


def restore(model: Decoder) -> None:
    """Puts the originals back, in a model that has no adapters left."""
    if model.originals is None:
        return
    for path, each in [*parameters_of(model)]:
        if (original := getattr(model.originals, dotted(path), None)) is not None:
            kind = Constant if isinstance(each, Constant) else nnx.Param
            setattr(_module_at(model, path[:-1]), path[-1], kind(original.get_value()))
    if model.originals.was_tied:
        model.lm_head = nnx.static(None)
    model.originals = nnx.data(None)


def _originals(model: Decoder) -> Originals:
    if model.originals is None:
        model.originals = Originals()
    return model.originals


def _module_at(model: Any, path: ParameterPath) -> Any:
    def child(parent: Any, step: Any) -> Any:
        is_item = isinstance(step, int) or isinstance(parent, dict)
        return parent[step] if is_item else getattr(parent, step)

    return functools.reduce(child, path, model)
