"""Gives a model LoRA adapters, and gives the model without them."""

import functools
import re
from collections.abc import Sequence

from flax import nnx

from fusedjax._base import checks
from fusedjax.models._common import sites as projections
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.sites import Site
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
        rngs: For the first factors, and for the dropout.

    Raises:
        ValueError: If a target matches nothing or already has an adapter. The model is unchanged.
    """
    check_model(model)
    chosen = _chosen([*projections.sites(model)], targets)
    if taken := [each.name for each in chosen if not each.is_free]:
        raise ValueError(
            f"A projection takes one adapter, and `{taken[0]}` has one or is wrapped. Choose other "
            "`targets`, or start from `without_adapters(model)`."
        )
    make = functools.partial(Adapter, rank=rank, alpha=alpha, rank_stabilized=rank_stabilized)
    adapters = [make(x.shape, dropout=dropout if x.takes_dropout else 0, rngs=rngs) for x in chosen]
    for site, adapter in zip(chosen, adapters, strict=True):
        site.attach(adapter)


def without_adapters(model: Decoder) -> Decoder:
    """Returns the base model, which shares its arrays with `model`: a reference policy for free.

    Under `jit`, call it inside the step. A step that donates `model` invalidates an earlier result.
    """
    check_model(model)
    base = nnx.clone(model)
    for site in projections.sites(base):
        site.detach()
    return base


def check_model(model: Decoder) -> None:
    if not isinstance(model, Decoder):
        raise TypeError(
            "`model` must come from `from_pretrained` or `from_config`. Received "
            f"{checks.describe(model)}. For a model of your own, use `fusedjax.nnx.AdaptedLinear`."
        )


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
