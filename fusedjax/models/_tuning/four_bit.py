"""Rounds a model's projections to 4 bits, one at a time."""

import jax
from jax.sharding import PartitionSpec

from fusedjax._base.axes import Dims
from fusedjax.models._common import parameter_roles
from fusedjax.models._common.checkpoint_format import ParameterPath
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.sharding import ModelMesh, SplitRules, parameters_of
from fusedjax.models._common.sites import Site, sites
from fusedjax.ops.linear.nf4 import BLOCK, NF4, quantize_nf4


def quantizable(model: Decoder) -> dict[ParameterPath, Site]:
    """Returns the sites that may be held in 4 bits, by the paths of their weights."""
    return {x.weights_path: x for x in sites(model) if x.is_in_layers and x.can_quantize}


def check_any(model: Decoder) -> None:
    if not quantizable(model):
        raise ValueError(
            f'`quantize="nf4"` needs a projection whose inputs are a multiple of {BLOCK}. This '
            f"model has none: its `hidden_size` is {model.config.hidden_size}. Leave it out."
        )


def dims_of(site: Site, mesh: ModelMesh, rules: SplitRules) -> Dims:
    """Returns the split of a site's weights, codes and scales alike, which cuts no block."""
    *stack, rows, columns = site.shape
    scales = *stack, rows // BLOCK, columns
    return mesh.parameter_dims(rules, (*site.weights_path, "scales"), scales)


def rounded(weights: jax.Array, mesh: ModelMesh | None, dims: Dims) -> NF4:
    """Rounds weights that are split as `dims`, each part on the device that holds it."""
    if mesh is None:
        result = quantize_nf4(weights)
    else:
        result = _round_parts(weights, mesh, mesh.placement.spec(dims))
    # The caller would otherwise run ahead, and queue many unrounded tensors on the device.
    return jax.block_until_ready(result)


def draw(model: Decoder, mesh: ModelMesh | None) -> None:
    """Draws the weights of a model that has deferred them, and rounds each as it comes."""
    check_any(model)
    chosen, rules = quantizable(model), {} if mesh is None else model._rules(mesh)
    for path, parameter in [*parameters_of(model)]:
        site, value = chosen.get(path), parameter.get_value()
        if site is None:
            dims = () if mesh is None else mesh.parameter_dims(rules, path, value.shape)
            parameter.set_value(parameter_roles.placed(value, mesh, dims))
        else:
            dims = () if mesh is None else dims_of(site, mesh, rules)
            site.set_four_bit(rounded(parameter_roles.placed(value, mesh, dims), mesh, dims))


@jax.jit(static_argnums=(1, 2))
def _round_parts(weights: jax.Array, mesh: ModelMesh, spec: PartitionSpec) -> NF4:
    on_parts = jax.shard_map(quantize_nf4, mesh=mesh.placement.mesh, in_specs=spec, out_specs=spec)
    return on_parts(weights)
