"""What the layer ops share: the choice for a call on a mesh, and one `custom_vjp` over kernels."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

from fusedjax._base import varying
from fusedjax._base.axes import Axes, Dims
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice, Implementation, Objection, choose, would_gather
from fusedjax.ops._normalization import STATISTIC
from fusedjax.parallel._activations import ActivationSplit, Roles
from fusedjax.parallel._placement import typed_dims

_KEEP_STATISTICS = jax.checkpoint_policies.save_only_these_names(STATISTIC)


class Layer(abc.ABC):
    """An op's static options, as a frozen dataclass, and its two implementations.

    Its methods take two pytrees: `arrays`, which get gradients, and `constants`, which do not.
    """

    @abc.abstractmethod
    def formula(self, arrays: Any, constants: Any) -> Any:
        """Returns the outputs, in plain JAX."""

    @abc.abstractmethod
    def forward(self, gpu: Gpu, arrays: Any, constants: Any) -> tuple[Any, Any]:
        """Returns the outputs, and the statistics that `backward` needs, from the kernels."""

    @abc.abstractmethod
    def backward(self, gpu: Gpu, kept: Any, constants: Any, statistics: Any, cotangent: Any) -> Any:
        """Returns the gradients of the arrays, from the kernels."""

    def keep(self, arrays: Any, outputs: Any) -> Any:
        """Returns the arrays that the backward pass reads."""
        return arrays

    def constant_dims(self, constants: Any, dims: Dims) -> list[Dims]:
        """Returns the split of each constant, given that of the activations."""
        return [()] * len(jax.tree.leaves(constants))

    def through_xla(self, arrays: Any, constants: Any) -> Any:
        """Returns the outputs. Without the checkpoint, JAX would keep float32 intermediates."""
        # A barrier would give the inputs a second name. XLA's GPU compiler can then overwrite one
        # through its first name while it still reads the second, and return wrong values.
        formula = jax.checkpoint(self.formula, prevent_cse=False, policy=_KEEP_STATISTICS)
        return formula(arrays, constants)

    def backward_through_xla(self, kept: Any, constants: Any, cotangent: Any) -> Any:
        """Stands in for `backward` on another platform than the GPU, and for its derivative."""
        return jax.vjp(lambda arrays: self.formula(arrays, constants), kept)[1](cotangent)[0]


@dataclasses.dataclass(frozen=True)
class ShardedChoice:
    """Which implementation a call takes, and on which part of its arrays each device runs it."""

    choice: Choice
    split: ActivationSplit

    @classmethod
    def of(
        cls,
        implementation: Implementation,
        axes: Axes | None,
        dtype: DTypeLike,
        activations: list[jax.Array],
        roles: Roles,
        *objections: Objection,
    ) -> Self:
        """Chooses Triton or else XLA, for activations of one shape. `objections` are to Triton."""
        split = ActivationSplit.of(axes, activations, roles)
        if split.needs_compiler or split.placement.is_blind:
            objections += (would_gather(),)
        if split.cuts_whole_axis:
            reason = f'"triton" needs axes {roles.whole} of its input whole on each device'
            fix = "reshard it, or leave `implementation` out"
            objections += (Objection(reason, ValueError, jax.typeof(activations[0]), fix),)
        choice = choose(implementation, dtype, *objections, matmul=False)
        if implementation == "triton":
            split.placement.check_reach('implementation="triton"', split.dims)
            split = split.guessed()
        return cls(choice, split)

    def run(self, layer: Layer, arrays: Any, constants: Any) -> Any:
        """Returns the layer's outputs, split as its activations are."""
        placement, dims = self.split.placement, self.split.dims
        local = functools.partial(apply, layer, self.choice)
        if self.split.needs_compiler:
            return placement.through_compiler(local, dims, arrays, constants)
        if not placement.opens(dims):
            return local(arrays, constants)
        leaves, structure = jax.tree.flatten((arrays, constants))
        splits = [
            dims if each.shape == self.split.shape else () for each in jax.tree.leaves(arrays)
        ]
        return placement.map(
            lambda *parts: local(*jax.tree.unflatten(structure, parts)),
            leaves,
            splits + layer.constant_dims(constants, dims),
            placement.spec(dims),
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def apply(layer: Layer, choice: Choice, arrays: Any, constants: Any) -> Any:
    """Returns the layer's outputs."""
    arrays = jax.tree.map(strongly_typed, arrays)
    sizes = (size for each in jax.tree.leaves(arrays) for size in each.shape)
    is_symbolic = any(map(jax.export.is_symbolic_dim, sizes))
    if is_symbolic and choice.gpu is not None and choice.is_named:
        raise ValueError(
            'implementation="triton" compiles a kernel for each shape. Received a symbolic one. '
            "Leave `implementation` out."
        )
    if choice.gpu is None or is_symbolic:
        return layer.through_xla(arrays, constants)
    return _through_kernels(layer, choice, *varying.alike((arrays, constants)))


def strongly_typed(array: jax.Array) -> jax.Array:
    """A kernel sees only dtypes, so a formula must not promote `jnp.full(n, 0.5)` more weakly."""
    return jax.lax.convert_element_type(array, array.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _through_kernels(layer: Layer, choice: Choice, arrays: Any, constants: Any) -> Any:
    return _forward(layer, choice, arrays, constants)[0]


def _forward(layer: Layer, choice: Choice, arrays: Any, constants: Any) -> tuple[Any, Any]:
    def run(gpu: Gpu | None, *inputs: Any) -> tuple[Any, Any]:
        if gpu is not None:
            return layer.forward(gpu, *inputs)
        # Both platforms must return the same arrays, although XLA's backward pass reads none.
        assert choice.gpu is not None
        _, shapes = jax.eval_shape(functools.partial(layer.forward, choice.gpu), *inputs)
        unread = jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), shapes)
        return layer.formula(*inputs), varying.along(varying.axes_of(inputs), unread)

    outputs, statistics = run_pass(choice, run, arrays, constants)
    return outputs, (layer.keep(arrays, outputs), constants, statistics)


def _backward(layer: Layer, choice: Choice, residuals: Any, cotangent: Any) -> tuple[Any, None]:
    def run(gpu: Gpu | None, arrays: Any, fixed: Any) -> Any:
        (kept, cotangent), (constants, statistics) = arrays, fixed
        if gpu is None:
            return layer.backward_through_xla(kept, constants, cotangent)
        return layer.backward(gpu, kept, constants, statistics, cotangent)

    return run_pass(choice, run, (residuals[0], cotangent), residuals[1:]), None


_through_kernels.defvjp(_forward, _backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def run_pass(choice: Choice, run: Callable[..., Any], arrays: Any, fixed: Any) -> Any:
    """Returns `run(gpu, arrays, fixed)`, whose derivative by the arrays is that of XLA's form."""
    if choice.is_named or not jax.sharding.get_abstract_mesh().explicit_axes:
        return choice.run(run, arrays, fixed)

    @custom_vmap
    def one_example(*inputs: Any) -> Any:
        return choice.run(run, *inputs)

    @one_example.def_vmap
    def batch(size: int, is_batched: list[Any], *inputs: Any) -> tuple[Any, Any]:
        # Kernels loop over the examples, and JAX cannot loop along an axis that a type splits.
        pairs = zip(jax.tree.leaves(inputs), jax.tree.leaves(is_batched), strict=True)
        is_split = any(is_mapped and typed_dims(each)[0] for each, is_mapped in pairs)
        in_axes = tuple(jax.tree.map(lambda is_mapped: 0 if is_mapped else None, is_batched))

        def mapped(gpu: Gpu | None, *inputs: Any) -> Any:
            return jax.vmap(functools.partial(run, gpu), in_axes)(*inputs)

        outputs = mapped(None, *inputs) if is_split else run_pass(choice, mapped, *inputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return one_example(arrays, fixed)


@run_pass.defjvp
def _second_order(choice: Choice, run: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """Differentiates XLA's form of a pass, which works its statistics out from the arrays."""
    if choice.is_named:
        raise NotImplementedError(
            "A layer's Triton kernels give first derivatives only. For second derivatives, leave "
            '`implementation` out, or pass implementation="xla".'
        )
    arrays, fixed = primals
    _, tangent = jax.jvp(lambda each: run(None, each, fixed), (arrays,), tangents[:1])
    return run_pass(choice, run, arrays, fixed), tangent
