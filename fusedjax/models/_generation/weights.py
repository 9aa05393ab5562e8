"""The copies of a model that `generate` runs."""

import copy
from typing import Any

import jax
from flax import nnx

from fusedjax._base.axes import Axes
from fusedjax.losses.head import Head, as_head, with_weights
from fusedjax.models._common.adapters import base_and_adapters, is_float8, is_linear
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.layers.merged import MergedMLP, MergedPart, MergedProjections
from fusedjax.models._common.layers.norms import ZeroCenteredRMSNorm
from fusedjax.nnx import GatedDeltaNet, GatedMLP, RMSNorm
from fusedjax.nnx.experts import Experts
from fusedjax.nnx.linear import AdaptedLinear, FourBit
from fusedjax.ops.moe.float8 import RoundedStack

# Each group of projections has one input. The decoders' own layers list theirs as `PROJECTIONS`.
_GROUPS: dict[type, tuple[tuple[str, ...], ...]] = {
    GatedMLP: (("gate_proj", "up_proj"), ("down_proj",)),
    GatedDeltaNet: (("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), ("out_proj",)),
}


class _RoundedOnce(nnx.Module):
    """Stands in for the `nnx.Param` of a stack of experts, as `FourBit` does."""

    def __init__(self, stack: jax.Array) -> None:
        self.stack = nnx.data(RoundedStack.of(stack))

    def __getitem__(self, _: Any) -> RoundedStack:
        return self.stack


def for_sampling(model: Decoder, merges: bool) -> Decoder:
    """Returns a copy without dropout, whose weights are cast once and not at every step."""
    model = nnx.clone(model)
    model.eval()
    modules = [each for _, each in nnx.iter_graph(model) if isinstance(each, nnx.Module)]
    for layer in modules:
        _cast_weights(layer, model)
        # cuDNN can be named for the training of whole rows, but takes no padding and no pages.
        if getattr(layer, "implementation", None) == "cudnn":
            layer.implementation = None  # type: ignore[attr-defined]
    for layer in modules if merges else ():
        for names in _GROUPS.get(type(layer)) or getattr(layer, "PROJECTIONS", ()):
            _merge(layer, names, model)
        if isinstance(layer, Experts) and layer.matmul_dtype is not None:
            _round_once(layer)
    for owner in modules:
        for name, mlp in [*nnx.iter_children(owner)]:
            if type(mlp) is GatedMLP and mlp.activation == "silu":
                parts: Any = mlp.gate_proj, mlp.down_proj
                if all(type(each) is MergedPart for each in parts):
                    setattr(owner, str(name), MergedMLP(*(each.whole for each in parts)))
    return model


def for_steps(model: Decoder) -> Decoder:
    """Returns a copy for the few rows of a step, whose launches cost more than their work.

    XLA fuses these layers with their inputs. Prompts keep the kernels, to round as training does.
    """
    model = nnx.clone(model)
    for _, layer in nnx.iter_graph(model):
        if isinstance(layer, RMSNorm | ZeroCenteredRMSNorm | GatedMLP):
            layer.implementation = layer.implementation or "xla"
    return model


def head_for_sampling(model: Decoder) -> Head:
    """Returns the head in the model's dtype. A step's rows are split by the batch alone."""
    head = copy.copy(as_head(model.head))
    if head.axes is not None:
        head.axes = Axes(**vars(head.axes) | {"sequence": None})
    return with_weights(head, head.kernel.astype(model.dtype), head.bias)


def _cast_weights(layer: Any, model: Decoder) -> None:
    variables = []
    if _is_plain_linear(layer, model):
        variables = [layer.kernel]
    elif isinstance(layer, Experts):
        variables = [layer.gate_up_proj, layer.down_proj]
    for each in variables:
        if isinstance(each, nnx.Param):
            each.set_value(each[...].astype(model.dtype))


def _round_once(layer: Experts) -> None:
    for name in ("gate_up_proj", "down_proj"):
        # A float8 copy of 4-bit weights would take twice their memory.
        if isinstance(stack := getattr(layer, name), nnx.Param):
            setattr(layer, name, _RoundedOnce(stack[...]))


def _merge(owner: nnx.Module, names: tuple[str, ...], model: Decoder) -> None:
    layers = [getattr(owner, name) for name in names]
    bases = [base_and_adapters(each)[0] for each in layers]
    if not all(_is_plain_linear(each, model) for each in bases):
        return
    kinds = {(isinstance(each.kernel, FourBit), is_float8(each)) for each in bases}
    # A float8 copy of 4-bit weights would take twice their memory.
    if len(kinds) == 1 and kinds != {(True, True)}:
        whole = MergedProjections(layers, model.dtype, model.axes, model.implementation)
        for index, name in enumerate(names):
            setattr(owner, name, MergedPart(whole, index))


def _is_plain_linear(layer: Any, model: Decoder) -> bool:
    if not is_linear(layer) or layer.dtype != model.dtype:
        return False
    return type(layer) is AdaptedLinear or (
        layer.dot_general is jax.lax.dot_general and layer.precision is None
    )
