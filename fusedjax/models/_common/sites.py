"""The places in a model that can take an adapter, 4-bit weights or float8 products."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from flax import nnx

from fusedjax.models._common.adapters import base_and_adapters, is_float8, is_linear
from fusedjax.models._common.checkpoint_format import dotted
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.sharding import ModelMesh
from fusedjax.nnx import MixtureOfExperts
from fusedjax.nnx.experts import Experts
from fusedjax.nnx.linear import AdaptedLinear, Adapter, FourBit, is_plain
from fusedjax.ops.linear.nf4 import BLOCK, NF4

HEAD = "lm_head"


@dataclasses.dataclass(frozen=True)
class Site:
    """A projection, which is the attribute `path[-1]` of `owner`.

    Attributes:
        path: From the model, as in `("layers", 0, "self_attn", "q_proj")`.
    """

    model: Decoder
    path: tuple[Any, ...]
    owner: Any

    @property
    def name(self) -> str:
        return dotted(self.path)

    @property
    def layer(self) -> Any:
        return getattr(self.owner, self.path[-1])

    @property
    def weights(self) -> Any:
        """An `nnx.Param` or a `FourBit`."""
        return base_and_adapters(self.layer)[0].kernel

    @property
    def weights_path(self) -> tuple[Any, ...]:
        return *self.path, "kernel"

    @property
    def shape(self) -> tuple[int, ...]:
        """`[in_features, out_features]`, after any axis of experts."""
        return self.weights.shape

    @property
    def adapter(self) -> Adapter | None:
        return self.layer.lora if type(self.layer) is AdaptedLinear else None

    @property
    def adapters(self) -> list[Any]:
        """Its `Adapter` and any hand-wrapped ones."""
        return base_and_adapters(self.layer)[1]

    @property
    def is_free(self) -> bool:
        """Whether `attach` can give it an adapter."""
        return is_plain(self.layer) or (type(self.layer) is AdaptedLinear and self.adapter is None)

    @property
    def is_router(self) -> bool:
        return self.is_bare_router or self.path[-2:-1] == ("router",)

    @property
    def is_bare_router(self) -> bool:
        """Whether it is a router whose weights are no linear layer in transformers."""
        return isinstance(self.owner, MixtureOfExperts) and self.path[-1] in ("gate", "router")

    @property
    def is_in_layers(self) -> bool:
        """Whether it is a projection of a decoder's layer, other than a router."""
        return self.path[0] == "layers" and not self.is_router

    @property
    def takes_dropout(self) -> bool:
        """The losses take the head's weights, and never call it."""
        return self.path != (HEAD,)

    @property
    def can_quantize(self) -> bool:
        """Whether its weights divide into whole blocks."""
        return self.path != (HEAD,) and self.shape[-2] % BLOCK == 0

    @property
    def takes_float8(self) -> bool:
        """Routers and a shared expert's gate do not."""
        return self.is_in_layers and not isinstance(self.owner, MixtureOfExperts)

    def attach(self, adapter: Adapter, mesh: ModelMesh | None) -> None:
        """Sets the adapter, and puts it on `mesh`, which is `ModelMesh.for_call(model)`."""
        if mesh is not None:
            rules = self.model._rules(mesh)
            for path, node in nnx.iter_graph(adapter):
                if isinstance(node, nnx.Variable):
                    dims = mesh.parameter_dims(rules, (*self._adapter_path, *path), node.shape)
                    node.set_value(mesh.put(node[...], dims))
        self._set_adapter(adapter)

    def detach(self) -> None:
        """Takes away any adapters, hand-wrapped ones too."""
        base = base_and_adapters(self.layer)[0]
        if is_float8(base) or (type(base) is AdaptedLinear and isinstance(base.kernel, FourBit)):
            base.lora = None
        elif type(base) in (nnx.LoRALinear, AdaptedLinear):
            options = {name: getattr(base, name) for name in ("dtype", "preferred_element_type")}
            base = linear_of(base.kernel, base.bias, **options)
        setattr(self.owner, self.path[-1], base)

    def set_four_bit(self, weights: NF4) -> None:
        """Replaces the weights."""
        layer = self._adapted()
        layer.kernel = FourBit(weights, layer.kernel.dtype)

    def set_matmul_dtype(self, dtype: Any) -> None:
        self._adapted().matmul_dtype = dtype

    @property
    def _adapter_path(self) -> tuple[Any, ...]:
        return *self.path, "lora"

    def _set_adapter(self, adapter: Adapter) -> None:
        self._adapted().lora = adapter

    def _adapted(self) -> AdaptedLinear:
        if type(self.layer) is not AdaptedLinear:
            options = {name: getattr(self.model, name) for name in ("axes", "implementation")}
            setattr(self.owner, self.path[-1], AdaptedLinear(self.layer, **options))
        return self.layer


class _HeldApart(Site):
    """Weights that are no layer of their own. Their adapter is another attribute of the owner."""

    @property
    def adapter(self) -> Adapter | None:
        return getattr(self.owner, self._adapter_path[-1])

    @property
    def adapters(self) -> list[Any]:
        return [] if self.adapter is None else [self.adapter]

    @property
    def is_free(self) -> bool:
        return self.adapter is None

    @property
    def takes_dropout(self) -> bool:
        return False

    def detach(self) -> None:
        setattr(self.owner, self._adapter_path[-1], nnx.data(None))

    def _set_adapter(self, adapter: Adapter) -> None:
        setattr(self.owner, self._adapter_path[-1], adapter)


class StackSite(_HeldApart):
    """One of a layer's two stacks of experts."""

    @property
    def weights(self) -> Any:
        return self.layer

    @property
    def weights_path(self) -> tuple[Any, ...]:
        return self.path

    def set_four_bit(self, weights: NF4) -> None:
        setattr(self.owner, self.path[-1], FourBit(weights, self.layer.dtype))

    def set_matmul_dtype(self, dtype: Any) -> None:
        self.owner.matmul_dtype = dtype

    @property
    def _adapter_path(self) -> tuple[Any, ...]:
        return *self.path[:-1], self.path[-1].replace("_proj", "_lora")


class TiedHeadSite(_HeldApart):
    """A head that is the embedding table. Its adapter leaves the embedding as it is."""

    @property
    def weights(self) -> Any:
        return self.model.embed_tokens.embedding

    @property
    def weights_path(self) -> tuple[Any, ...]:
        return "embed_tokens", "embedding"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape[::-1]

    @property
    def _adapter_path(self) -> tuple[Any, ...]:
        return ("tied_head_lora",)


def sites(model: Decoder) -> Iterator[Site]:
    """Yields them all. The caller may change each as it comes."""
    yield from _sites_in(model, (), model)
    if model.lm_head is None:
        yield TiedHeadSite(model, (HEAD,), model)


def _sites_in(model: Decoder, path: tuple[Any, ...], owner: Any) -> Iterator[Site]:
    if isinstance(owner, Experts):
        yield from (StackSite(model, (*path, x), owner) for x in ("gate_up_proj", "down_proj"))
        return
    for name, child in [*nnx.iter_children(owner)]:
        if is_linear(base_and_adapters(child)[0]):
            yield Site(model, (*path, name), owner)
        elif isinstance(child, nnx.Module):
            yield from _sites_in(model, (*path, name), child)


def linear_of(kernel: Any, bias: nnx.Param | None, **options: Any) -> nnx.Linear:
    """Returns an `nnx.Linear` with these very parameters."""
    options |= {"use_bias": bias is not None, "param_dtype": kernel.dtype}
    linear = nnx.eval_shape(lambda: nnx.Linear(*kernel.shape, **options, rngs=nnx.Rngs(0)))
    linear.kernel, linear.bias = kernel, bias
    return linear
