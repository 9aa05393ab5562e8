"""Puts a PEFT adapter into a model, once all of it has been read."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding

from fusedjax._base.dtypes import wide_dtype
from fusedjax.models._checkpoint import reading, weights
from fusedjax.models._checkpoint.hub import Source
from fusedjax.models._common.checkpoint_format import ParameterPath, dotted
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.sharding import ModelMesh, parameters_of
from fusedjax.models._common.sites import Site, sites
from fusedjax.models._peft import matching
from fusedjax.models._peft.config import AdapterConfig
from fusedjax.models._peft.factors import Factors
from fusedjax.models._tuning import whole_modules
from fusedjax.models._tuning.whole_modules import HEAD_KERNEL, TABLE
from fusedjax.nnx.linear import Adapter


def load(model: Decoder, source: Source, config: AdapterConfig, rngs: nnx.Rngs) -> None:
    parameters = dict(parameters_of(model))
    if held := [path for path, each in parameters.items() if isinstance(each, nnx.LoRAParam)]:
        raise ValueError(
            f"A model takes one adapter, and this one has `{dotted(held[0])}`. Load "
            "into `without_adapters(model)`. There is no need to call `add_lora` first."
        )
    contents = matching.match(model, config, reading.tensors_in(source.adapter_weights()))
    chosen = [each for each in sites(model) if each.name in contents.adapters]
    if wrapped := [each.name for each in chosen if not each.is_free]:
        raise ValueError(
            f"An adapter needs a plain `nnx.Linear`, and `{wrapped[0]}` has a `dot_general` or a "
            "`precision` of its own. Load the adapter before you change the layer."
        )
    mesh = ModelMesh.for_call(model)
    adapters = {x.name: _adapter(x, contents.adapters[x.name], config, rngs) for x in chosen}

    def read(path: ParameterPath, tensor: reading.StoredTensor) -> jax.Array:
        if path not in parameters:  # The head of a tied model
            return read(TABLE, tensor).T
        like = parameters[path][...]
        sharding = like.sharding if isinstance(like.sharding, NamedSharding) else None
        return weights.read_array(tensor, path, wide_dtype(like.dtype), sharding)

    values = {path: read(path, tensor) for path, tensor in contents.whole.items()}
    if contents.unties and HEAD_KERNEL in values:
        whole_modules.untie(model, nnx.LoRAParam(values.pop(HEAD_KERNEL)))
    elif contents.unties:
        whole_modules.untie(model, nnx.Param(parameters[TABLE][...].T))
    for path, value in values.items():
        whole_modules.train(model, path, value)
    for site in sites(model):  # Afresh, since the head may be another.
        if site.name in adapters:
            site.attach(adapters[site.name], mesh)


def _adapter(site: Site, factors: Factors, config: AdapterConfig, rngs: nnx.Rngs) -> Adapter:
    # To 12 digits, so that `alpha` comes back from a division by a square root as it was.
    alpha = float(f"{factors.scale * config.divisor(factors.rank):.12g}")
    adapter = Adapter(
        site.shape,
        factors.rank,
        alpha=alpha,
        rank_stabilized=config.use_rslora,
        dropout=config.lora_dropout if site.takes_dropout else 0.0,
        rngs=rngs,
    )
    adapter.lora_a.set_value(jnp.asarray(factors.first))
    adapter.lora_b.set_value(jnp.asarray(factors.second))
    adapter.deterministic = True
    return adapter
