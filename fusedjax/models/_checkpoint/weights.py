"""Translates between a model's parameters and the tensors of a Hugging Face checkpoint."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from fusedjax.models._checkpoint import experts
from fusedjax.models._checkpoint.matching import check_shapes, listed
from fusedjax.models._checkpoint.reading import StoredTensor
from fusedjax.models._common.adapters import merged, merged_projection
from fusedjax.models._common.checkpoint_format import ExpertNames, ParameterPath, dotted
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.sharding import ModelMesh, on_host, parameters_of
from fusedjax.models._common.sites import Site, sites
from fusedjax.models._tuning import four_bit, whole_modules
from fusedjax.nnx.linear import FourBit
from fusedjax.ops.linear.nf4 import NF4

_REBUILD = "Build a model of the new size with `from_config`, and copy the weights into it."


class PendingTensor(NamedTuple):
    """A tensor to save, fetched late so that only one shard is in host memory at a time."""

    nbytes: int
    dtype: np.dtype
    fetch: Callable[[], np.ndarray]


def load_weights(
    model: Decoder, tensors: dict[str, StoredTensor], mesh: ModelMesh | None, quantizes: bool
) -> None:
    """Fills an abstract model from the tensors that `matching` found to be its own.

    A projection that is stored in 4 bits stays so, and `quantizes` rounds the others.
    """
    rules = {} if mesh is None else model._rules(mesh)
    parameters, short_name = dict(parameters_of(model)), model._CHECKPOINT.short_name
    shapes = {short_name(path): stored_shape(path, x.shape) for path, x in parameters.items()}
    check_shapes(tensors, shapes, full_namer(model))
    if quantizes:
        four_bit.check_any(model)
    quantizable = four_bit.quantizable(model)
    for path, parameter in parameters.items():
        tensor, site = tensors[short_name(path)], quantizable.get(path)
        packed = None if site is None else tensor.four_bit()
        if site is None or not (packed or quantizes):
            dims = () if mesh is None else mesh.parameter_dims(rules, path, parameter.shape)
            sharding = None if mesh is None else mesh.sharding(dims)
            parameter.set_value(read_array(tensor, path, parameter.dtype, sharding))
            continue
        dims = () if mesh is None else four_bit.dims_of(site, mesh, rules)
        sharding = None if mesh is None else mesh.sharding(dims)
        if packed:
            site.set_four_bit(NF4(*(read_array(each, path, None, sharding) for each in packed)))
        else:
            # Rounding to `param_dtype` first would move some weights to another level.
            site.set_four_bit(
                four_bit.rounded(read_array(tensor, path, None, sharding), mesh, dims)
            )


def read_array(
    tensor: StoredTensor, path: ParameterPath, dtype: Any, sharding: NamedSharding | None
) -> jax.Array:
    """Returns the value of the parameter at `path`, by default in the tensor's own dtype."""
    axes = _stored_axes(path, len(tensor.shape))
    if sharding is None:
        return jnp.asarray(tensor.read(), dtype).transpose(axes)
    return _read_parts(tensor, axes, dtype, sharding)


def stored_shape(path: ParameterPath, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(shape[at] for at in _stored_axes(path, len(shape)))


def stored_values(path: ParameterPath, array: jax.Array) -> np.ndarray:
    """Returns a parameter's tensor. If several processes hold it, they must all call this."""
    return on_host(array.transpose(_stored_axes(path, array.ndim)))


def full_namer(model: Decoder) -> Callable[[str], str]:
    """Returns what gives a short name the prefix that it has in transformers."""
    return functools.partial(model._CHECKPOINT.full_name, model.origin.settings["model_type"])


def export_weights(
    model: Decoder, template: Decoder, dtype: np.dtype | None
) -> dict[str, PendingTensor]:
    """Returns `model`'s tensors with adapters merged, if they fit the abstract `template`.

    With no `dtype`, each keeps that of its parameter, whatever its adapter's is.
    """
    tensors: dict[str, PendingTensor] = {}
    saved: set[int] = set()
    checkpoint, model_type = template._CHECKPOINT, template.origin.settings["model_type"]
    full_name, expert_names = full_namer(template), checkpoint.expert_names(model_type)
    # The stacks of experts and a tied head are no layers, and their adapters lie beside them.
    apart = {each.path: each for each in sites(model) if type(each) is not Site}
    # The parts of a stack of experts are written one after another, and share one fetch.
    fetch = functools.lru_cache(maxsize=1)(_fetch)
    for path, expected in parameters_of(template):
        if path[:-1] in apart:
            read: Callable[[], Any] = functools.partial(_read_tied_head, model)
        else:
            read = _reader(model, template, path)
            read = functools.partial(_read_stack, apart[path]) if path in apart else read
        array, variables = read()
        if array is None or array.shape != expected.shape:
            raise ValueError(
                f"`{dotted(path)}` must have the shape that the config gives, {expected.shape}. "
                f"Received {getattr(array, 'shape', None)}. {_REBUILD}"
            )
        saved.update(id(each.scales if isinstance(each, FourBit) else each) for each in variables)
        choices = dtype, whole_modules.base_dtype(model, path), variables[0].dtype
        stored = np.dtype(next(each for each in choices if each is not None))
        shape = stored_shape(path, array.shape)
        parts = list(experts.slices(checkpoint.short_name(path), shape, expert_names))
        for name, index in parts:
            part = functools.partial(
                _part, functools.partial(fetch, read, path, stored), index, name, expert_names
            )
            size = array.size * stored.itemsize // len(parts)
            tensors[full_name(name)] = PendingTensor(size, stored, part)
    extra = [dotted(path) for path, value in parameters_of(model) if id(value) not in saved]
    if extra:
        raise ValueError(
            f"A checkpoint has no place for these parameters: {listed(extra)}. Merge them into "
            "the model's own or remove them, or save the whole state with Orbax."
        )
    return tensors


def _stored_axes(path: ParameterPath, count: int) -> tuple[int, ...]:
    """Returns the order of a parameter's axes in its tensor, which is also the way back."""
    if path[-2:-1] == ("experts",) and count == 3:
        return 0, 2, 1
    return tuple(range(count))[:: -1 if path[-1] == "kernel" else 1]


def _read_parts(
    tensor: StoredTensor, axes: tuple[int, ...], dtype: Any, sharding: NamedSharding
) -> jax.Array:
    """Reads the parts that this process's devices hold, each once, and nothing else."""
    shape = tuple(tensor.shape[at] for at in axes)

    @functools.cache
    def read(*ranges: tuple[int, ...]) -> np.ndarray:
        part = tensor.read(tuple(slice(*ranges[at][:2]) for at in axes))
        return np.asarray(part.transpose(axes), dtype, order="C")

    return jax.make_array_from_callback(
        shape, sharding, lambda index: read(*map(slice.indices, index or (), shape))
    )


def _reader(model: nnx.Module, template: nnx.Module, path: ParameterPath) -> Callable[[], Any]:
    """Returns what reads a parameter, having checked that no layer on the way to it was swapped."""
    layer: Any = model
    expected: Any = template
    for depth, step in enumerate(path[:-1], 1):
        layer, expected = _child(layer, step), _child(expected, step)
        may_be_adapted = isinstance(expected, nnx.Linear) and layer is not None
        # Flax's own norms compute the same as ours.
        stock = (each for each in (nnx.RMSNorm, nnx.LayerNorm) if isinstance(expected, each))
        kind = next(stock, type(expected))
        if not may_be_adapted and not isinstance(layer, kind):
            raise ValueError(
                f"`{dotted(path[:depth])}` must be the {type(expected).__name__} that the config "
                f"describes. Received {type(layer).__name__}. Save a changed model with Orbax."
            )
        if getattr(layer, "offset", 0) and isinstance(expected, nnx.RMSNorm):
            raise ValueError(
                f"`{dotted(path[:depth])}` must have no `offset`, as in the config. Received "
                f"{layer.offset}. Add it to the scale, or save the changed model with Orbax."
            )
        if isinstance(expected, nnx.List) and len(layer) != len(expected):
            raise ValueError(
                f"`{dotted(path[:depth])}` must have the length that the config gives, "
                f"{len(expected)}. Received {len(layer)}. {_REBUILD}"
            )
    return functools.partial(_read_parameter, layer, path, isinstance(expected, nnx.Linear))


def _child(parent: Any, step: str | int) -> Any:
    return parent[step] if isinstance(step, int) else getattr(parent, step, None)


def _read_parameter(
    layer: Any, path: ParameterPath, is_projection: bool
) -> tuple[Any, list[nnx.Variable]]:
    """Returns a parameter's value, and the variables that it accounts for."""
    if not is_projection:
        variable = getattr(layer, path[-1])
        return (None, []) if variable is None else (variable[...], [variable])
    projection = merged_projection(layer, dotted(path[:-1]))
    if path[-1] == "kernel":
        return projection.kernel, projection.kernel_variables
    return (None, []) if projection.bias is None else (projection.bias[...], [projection.bias])


def _read_stack(site: Site) -> tuple[Any, list[Any]]:
    factors = (x for each in site.adapters for x in (each.lora_a, each.lora_b))
    return merged(site.weights[...], site.adapters), [site.weights, *factors]


def _read_tied_head(model: Decoder) -> tuple[Any, list[Any]]:
    table, adapter = model.embed_tokens.embedding, model.tied_head_lora
    return merged(table[...].T, [adapter]), [table, adapter.lora_a, adapter.lora_b]


def _part(fetch: Callable[[], np.ndarray], index: Any, name: str, names: ExpertNames) -> np.ndarray:
    return fetch()[index] if index else experts.as_stored(name, names, fetch())


def _fetch(read: Callable[[], Any], path: ParameterPath, dtype: np.dtype) -> np.ndarray:
    values = stored_values(path, read()[0])
    with np.errstate(over="ignore"):
        # safetensors writes an array's buffer as it lies, whatever its strides.
        stored = np.ascontiguousarray(values, dtype)
    if dtype != values.dtype and np.isinf(stored).sum() > np.isinf(values).sum():
        raise ValueError(
            f"`dtype` must be able to hold every weight. Received {dtype.name}, and "
            f"`{dotted(path)}` reaches {float(abs(values).max()):g}. Pass a wider `dtype`."
        )
    return stored
