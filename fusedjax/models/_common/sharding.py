"""How a model of any family lies on a mesh, and how a call to it runs there.

A model is written once, for Auto axes. `ModelMesh.call` makes an Explicit mesh's axes Auto for the
length of a call, so adapters and wrappers need not say how each of their products is split.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from fusedjax._base import varying
from fusedjax._base.axes import ROLES, Axes, Dims, Names, among, flat, without
from fusedjax._flax.activations import constrain
from fusedjax.models._common.checkpoint_format import Constant
from fusedjax.models._common.layers.remat import changed_state
from fusedjax.parallel._placement import Placement, typed_dims

# From the end of a parameter's name, such as "q_proj.kernel", to the role of each of its axes.
SplitRules = Mapping[str, tuple[str | None, ...]]


@dataclasses.dataclass(frozen=True)
class ModelMesh:
    """A mesh, and which of its axes split what in a model."""

    placement: Placement

    @classmethod
    def of(cls, axes: Axes | None, arrays: Any = ()) -> Self | None:
        """Returns `None` if there is no mesh, or nothing that `axes` could say of it."""
        if axes is None:
            return None
        placement = Placement.of(None, arrays, remembered=axes)
        return None if placement.mesh.empty else cls(placement)

    @classmethod
    def for_call(cls, model: Any, per_token: jax.Array | None = None) -> Self | None:
        """As `of`, for a model and `[..., length]` of its input. Types can stand in for `axes`."""
        arrays = [jax.tree.leaves(nnx.state(model, nnx.Param)), per_token]
        axes = model.axes
        if axes is None and Placement.of(None, arrays).mesh.explicit_axes:
            axes = _axes_in_types(model, model._SPLIT_RULES, per_token)
        mesh = cls.of(axes, arrays)
        if mesh is not None:
            _refuse_local_parts(mesh.placement, *arrays)
        return mesh

    def names(self, role: str | None) -> Names:
        """Returns the mesh axes of a role, but for those of a `shard_map` around the call."""
        named = () if role is None else self.placement.role(role)
        return without(named, self.placement.mesh.manual_axes)

    def devices(self, role: str) -> int:
        """Returns how many ways a role splits an axis."""
        return self.placement.devices(self.names(role))

    def check_divides(self, setting: str, size: int, role: str) -> None:
        fix = f"Split it fewer ways, or leave `{role}` out of `axes`."
        self.placement.check_divides(f"The model's `{setting}`", size, self.names(role), fix)

    def dims(self, shape: tuple[int, ...], *roles: str | None) -> Dims:
        """Returns the split of an array whose first axes have these roles.

        An axis that does not divide stays whole, as it does in the layers. That is what lets a
        model decode, one token at a time.
        """
        wanted = [*map(self.names, roles), *[()] * len(shape)]
        pairs = zip(shape, wanted, strict=False)
        return tuple(() if size % self.placement.devices(each) else each for size, each in pairs)

    def token_dims(self, shape: tuple[int, ...]) -> Dims:
        """Returns the split of `[..., length]` that the losses expect."""
        pairs = zip(shape, self.placement.token_roles(len(shape)), strict=True)
        return tuple(() if size % self.placement.devices(each) else each for size, each in pairs)

    def parameter_dims(
        self, rules: SplitRules, path: tuple[Any, ...], shape: tuple[int, ...]
    ) -> Dims:
        """Returns the split of a parameter. One that has no rule is whole on every device."""
        roles = rules.get(_rule_name(path), ())
        dims = self.dims(shape, *roles)
        # One mesh axis cannot split a kernel twice.
        pairs = zip(dims, roles, strict=False)
        taken = flat(tuple(names for names, role in pairs if role in ("heads", "experts")))
        return tuple(
            without(names, taken) if roles[axis : axis + 1] == ("features",) else names
            for axis, names in enumerate(dims)
        )

    def sharding(self, dims: Dims) -> NamedSharding:
        return NamedSharding(self.placement.mesh, self.placement.spec(dims))

    def with_devices(self) -> Self:
        """Returns this mesh with its devices, which the context's abstract one lacks."""
        if isinstance(self.placement.mesh, Mesh):
            return self
        mesh = jax.sharding.get_mesh()
        if mesh.empty or mesh.abstract_mesh != self.placement.mesh:
            raise ValueError(
                f"Loading needs a mesh that has devices. Received {self.placement.mesh}. Pass "
                "`Axes(..., mesh=jax.make_mesh(...))`."
            )
        return type(self)(dataclasses.replace(self.placement, mesh=mesh))

    @functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
    def create(
        self, make: Callable[..., Any], shape: tuple[int, ...], dtype: Any, dims: Dims, *arrays: Any
    ) -> jax.Array:
        """Returns `make(*arrays, shape, dtype)`, of which each device makes only its own part."""

        def run(*arrays: Any) -> jax.Array:
            return self._with_auto_axes(
                lambda _, *arrays: (make(*arrays, shape, dtype), None), (dims,), *arrays
            )[0]

        # No argument is on the mesh, so only this can name its devices.
        is_concrete = isinstance(self.placement.mesh, Mesh)
        return (jax.jit(run, out_shardings=self.sharding(dims)) if is_concrete else run)(*arrays)

    def put(self, array: jax.Array, dims: Dims = ()) -> jax.Array:
        """Returns `array` split as `dims`, or by default whole on every device."""
        return self.create(_as_it_is, array.shape, array.dtype, dims, array)

    def call(self, function: Callable[..., Any], model: Any, dims: list[Dims], *inputs: Any) -> Any:
        """Returns `function(model, *inputs)`, compiled, with its leaves split as `dims`."""
        graph, states = nnx.graphdef(model), nnx.state(model, nnx.Param, ...)
        results, changed = _call(self, function, graph, tuple(dims), *states, inputs)
        nnx.update(model, changed)
        return results

    def _with_auto_axes(
        self, function: Callable[..., Any], dims: tuple[Dims, ...], *inputs: Any
    ) -> tuple[Any, Any]:
        """Runs `function(mesh, *inputs)`, which returns results for `dims`, and whole arrays."""
        placement = self.placement
        structures: list[Any] = []

        def run(*inputs: Any) -> tuple[list[jax.Array], Any]:
            mesh = self
            if placement.mesh.explicit_axes:
                retyped = jax.sharding.get_abstract_mesh()
                mesh = ModelMesh(dataclasses.replace(placement, mesh=retyped))
            results, others = function(mesh, *inputs)
            leaves, structure = jax.tree.flatten(results)
            structures.append(structure)
            pairs = zip(leaves, dims, strict=True)
            return [constrain(mesh.placement, *each) for each in pairs], others

        with jax.sharding.use_abstract_mesh(placement.mesh.abstract_mesh):
            if explicit := placement.mesh.explicit_axes:
                types = [*map(placement.typed, dims)], placement.typed(())
                run = jax.sharding.auto_axes(run, axes=explicit, out_sharding=types)
            leaves, others = run(*inputs)
        return structures[0].unflatten(leaves), others


def keep_split(axes: Axes | None, array: jax.Array, *roles: str | None) -> jax.Array:
    """Returns `array` with its first axes split by these roles, and the others whole."""
    mesh = ModelMesh.of(axes, array)
    if mesh is None:
        return array
    return constrain(mesh.placement, array, mesh.dims(array.shape, *roles))


def on_host(array: jax.Array) -> np.ndarray:
    """Returns a whole array. If several processes hold it, they must all call this."""
    if not array.is_fully_addressable and not array.is_fully_replicated:
        array = jax.device_put(array, NamedSharding(array.sharding.mesh, jax.P()))  # type: ignore[attr-defined]
    return np.asarray(array)


def parameters_of(tree: Any) -> Iterator[tuple[tuple[Any, ...], nnx.Variable]]:
    """Yields the variables that a checkpoint holds: each `nnx.Param` and `Constant`."""
    for path, node in nnx.iter_graph(tree):
        if isinstance(node, nnx.Param | Constant):
            yield tuple(path), node


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _call(outer: ModelMesh, function: Any, graph: Any, splits: Any, *arrays: Any) -> Any:
    def run(mesh: ModelMesh, parameters: Any, others: Any, inputs: Any) -> tuple[Any, Any]:
        model = nnx.merge(graph, parameters, others, copy=True)
        rules = model._rules(outer)
        model.set_attributes(_lacks_axes, axes=mesh.placement.axes, raise_if_not_found=False)
        # For the gradients' sake: XLA would leave them whole along the FSDP axes.
        for path, parameter in parameters_of(model):
            if _rule_name(path) in rules:
                dims = mesh.parameter_dims(rules, path, parameter.shape)
                parameter.set_value(constrain(mesh.placement, parameter[...], dims))
        # Writing anything else back would fail on a model that a traced function closes over.
        return function(model, *inputs), changed_state(model, others)

    return outer._with_auto_axes(run, splits, *arrays)


def _as_it_is(value: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return value


def _lacks_axes(_: Any, module: nnx.Module) -> bool:
    return getattr(module, "axes", ()) is None


def _rule_name(path: tuple[Any, ...]) -> str:
    """A projection keeps its rule when `nnx.LoRA` wraps it, and so do its weights' 4 bits."""
    steps = path[:-1] if path[-1] in ("codes", "scales") else path
    return ".".join([str(step) for step in steps if step != "base_module"][-2:])


def _axes_in_types(model: nnx.Module, rules: SplitRules, per_token: jax.Array | None) -> Axes:
    """Reads each role from the first array whose type splits an axis that has it."""
    found: dict[Any, Names] = {}
    if per_token is not None and per_token.ndim:
        *rows, found["sequence"] = typed_dims(per_token)
        found["batch"] = flat(tuple(rows))
    for path, parameter in parameters_of(model):
        roles = rules.get(_rule_name(path), ())
        for role, names in zip(roles, typed_dims(parameter[...]), strict=False):
            if role is not None and not found.get(role):
                found[role] = names
    tokens = found.get("batch", ()) + found.get("sequence", ())
    found["heads"] = without(found.get("heads", ()), tokens)
    found["features"] = without(found.get("features", ()), found.get("vocab", ()))
    return Axes(**found)  # type: ignore[arg-type]


def _refuse_local_parts(placement: Placement, parameters: Any, per_token: Any) -> None:
    """Inside `shard_map`, the model can split nothing more, and takes each part for a whole."""
    if not placement.mesh.manual_axes:
        return
    names = among(placement.role("sequence"), varying.axes_of(per_token))
    names += among(placement.role("heads", "vocab", "experts"), varying.axes_of(parameters))
    named = placement.role(*ROLES)
    if left := tuple(dict.fromkeys(name for name in named if placement.devices((name,)) > 1)):
        raise ValueError(
            f"A `shard_map` around a model must span every mesh axis that splits it. Received one "
            f"that leaves out {left}. Call the model outside it: `axes` is enough."
        )
    if names := without(names, placement.role("batch")):
        raise ValueError(
            f"A `shard_map` around a model may split only the batch. Received one that splits its "
            f"rows or parameters along {names}. Call the model outside it: `axes` is enough."
        )
