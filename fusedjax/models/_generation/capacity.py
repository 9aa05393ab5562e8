"""How many rows run at once, and how many pages they share, given the device's memory."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from flax import nnx

from fusedjax.models._common.cache import is_attention
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.sharding import ModelMesh
from fusedjax.nnx.experts import Experts
from fusedjax.nnx.linear import FourBit
from fusedjax.ops.linear.nf4 import NF4
from fusedjax.ops.sampling.api import MOST_LOGITS

PAGE = 64
# The tokens that a piece of the prompts holds, unless one prompt is longer
PIECE = 4096
# A round of steps needs no scheduling and no word from the host, but a row's end waits for it.
ROUND = 8
_LEAST_PAGE = 16
# The rest is left for the allocator's gaps, and for what XLA needs beyond our count.
_USABLE_SHARE = 0.8
# A vision tower's MLP is about three times as wide as a patch, and holds a few such arrays.
_TOWER_BYTES_A_BYTE = 8
_GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Capacity:
    """The sizes that a call is compiled for. Counts are for each shard of the batch.

    Attributes:
        prompts: How many the shard serves.
        length: That of the padded prompts.
        steps: The most tokens of a completion.
        slots: How many rows run at once.
        pages: Those of the widest window's pools.
        windows: Those of the attention layers, the widest first.
        packs: Whether a piece holds its prompts in one row. A recurrent state needs a row each.
        merges: Whether projections of one input are copied side by side.
    """

    shards: int
    prompts: int
    group: int
    length: int
    steps: int
    slots: int
    pages: int
    windows: tuple[int | None, ...]
    packs: bool
    merges: bool

    @property
    def page(self) -> int:
        longest = max(self.length, self.steps, _LEAST_PAGE)
        return min(PAGE, 1 << (longest - 1).bit_length())

    @property
    def round(self) -> int:
        return math.ceil(self.steps / math.ceil(self.steps / ROUND))

    @property
    def piece_prompts(self) -> int:
        """The most prompts of a piece."""
        most = math.ceil(self.slots / self.group)
        return most if self.packs else min(most, max(PIECE // self.length, 1))

    @property
    def piece_shape(self) -> tuple[int, int]:
        if not self.packs:
            return self.piece_prompts, self.length
        return 1, min(self.piece_prompts * self.length, max(PIECE, self.length))

    @property
    def entries(self) -> int:
        """How many prompts are held at once. Each slot may hold the last row of another group."""
        return min(self.prompts, self.slots + self.piece_prompts)

    def columns(self, window: int | None) -> tuple[int, int]:
        """Returns the most pages that a prompt holds, and a slot."""
        ring = math.inf if window is None else math.ceil((window - 1) / self.page) + 1
        prompt, own = (int(min(math.ceil(n / self.page), ring)) for n in (self.length, self.steps))
        return prompt, own

    def most_pages(self, window: int | None) -> int:
        """Returns the pages with which no row ever waits for one."""
        prompt, own = self.columns(window)
        return self.entries * prompt + self.slots * own

    def pool_pages(self, window: int | None) -> int:
        """A narrower window never needs more pages than the widest."""
        return min(self.pages, self.most_pages(window))


class Request(NamedTuple):
    """What a call asks for.

    Attributes:
        can_end: Whether a row can end before it has `steps` tokens.
        vision_bytes: Those of a prompt's patches, or `None` without images.
    """

    prompts: int
    length: int
    group: int
    steps: int
    max_running: int | None = None
    cache_tokens: int | None = None
    can_end: bool = True
    vision_bytes: int | None = None
    returns_routing: bool = False


class _Costs(NamedTuple):
    """Bytes on one device.

    Attributes:
        token: Those of a token's keys and values, for each window.
        state: Those of a row's other states.
        weights: Those of the model in its dtype.
        is_cast: Whether the parameters are in another, so that they must be copied.
        activations: Those of a token on its way through a layer.
        tower: Those of a prompt's patches on their way through the vision tower.
        results: Those of what is returned for a token, and of its copies on the way.
    """

    token: dict[int | None, float]
    state: float
    weights: float
    is_cast: bool
    activations: float
    tower: float
    results: int
    vocab_size: int

    def of(self, plan: Capacity) -> float:
        pools = sum(size * plan.pool_pages(window) for window, size in self.token.items())
        states = self.state * (2 * plan.slots + plan.entries + 2 * plan.piece_prompts)
        work = self.activations * max(math.prod(plan.piece_shape), plan.slots)
        work += self.tower * plan.piece_prompts
        logits = 16 * min(plan.slots * self.vocab_size, MOST_LOGITS)
        results = (
            self.results * plan.shards * plan.prompts * plan.group * (plan.length + plan.steps)
        )
        weights = self.weights * (self.is_cast or plan.merges)
        return pools * plan.page + states + work + logits + results + weights


def plan_for(model: Decoder, mesh: ModelMesh | None, request: Request) -> Capacity:
    """Returns the largest sizes that fit.

    Sizes go down by halves, so that a small change in the free memory seldom compiles again.
    """
    count, length, group, steps, max_running, cache_tokens, _, vision_bytes, _ = request
    shards = 1 if mesh is None else mesh.devices("batch")
    costs, free = _costs(model, mesh, request), _USABLE_SHARE * free_bytes(model, mesh)
    prompts = math.ceil(count / shards)
    slots = prompts * group
    if max_running is not None:
        slots = min(slots, max(max_running // shards, 1))
    windows = tuple(sorted(costs.token, key=lambda window: -(window or math.inf))) or (None,)
    # Side by side, split heads would no longer be in order on each device.
    can_merge = mesh is None or mesh.devices("heads") == 1
    merges = can_merge and (costs.is_cast or costs.weights <= free / 3)
    packs = not costs.state and vision_bytes is None
    widest = Capacity(shards, prompts, group, length, steps, slots, 0, windows, packs, merges)
    for first in (widest, dataclasses.replace(widest, merges=False)):
        for plan in _smaller_and_smaller(first, request):
            if costs.of(plan) <= free:
                return plan
    fix = "`cache_tokens`" if cache_tokens else "`max_new_tokens`"
    raise MemoryError(
        f"`generate` needs about {costs.of(plan) / _GIB:.3g} GiB on a device even with one row "
        f"running, and can use {free / _GIB:.3g}. Received {count * group} rows of {length} + "
        f"{steps} tokens. Lower {fix}, the prompts' length or the number of rows."
    )


def free_bytes(model: Decoder, mesh: ModelMesh | None) -> float:
    """Returns what the model's device has left, or the default one if the model is traced."""
    device, weights = jax.local_devices()[0], jax.tree.leaves(model.embed_tokens)[0]
    if isinstance(weights, jax.Array) and not isinstance(weights, jax.core.Tracer):
        device = min(weights.sharding.addressable_devices, key=str, default=device)
    statistics, memory = device.memory_stats() or {}, psutil.virtual_memory()
    limit = statistics.get("bytes_limit", memory.total)
    if mesh is not None and jax.process_count() > 1:
        return limit / 3  # They must all compile one program, whatever each has in use.
    return limit - statistics["bytes_in_use"] if "bytes_limit" in statistics else memory.available


def _smaller_and_smaller(plan: Capacity, request: Request) -> Iterator[Capacity]:
    prompt, own = plan.columns(plan.windows[0])
    given = request.cache_tokens and request.cache_tokens // plan.shards // plan.page
    if given is not None and given < prompt + own:
        raise ValueError(
            f"`cache_tokens` must hold a whole row, which takes "
            f"{(prompt + own) * plan.page * plan.shards} here. Received {request.cache_tokens}. "
            "Raise it, or lower `max_new_tokens`."
        )
    # Rows that can end seldom all run to the last step. With less than this, many would wait.
    usual = math.ceil(own / 4) if request.can_end else own
    while True:
        pages = plan.most_pages(plan.windows[0])
        least = max(math.ceil(plan.slots / plan.group) * prompt + plan.slots * usual, prompt + own)
        if given is None:
            while pages > least:
                yield dataclasses.replace(plan, pages=pages)
                pages //= 2
            yield dataclasses.replace(plan, pages=least)
        elif given >= least:
            yield dataclasses.replace(plan, pages=min(pages, given))
        if plan.slots == 1:
            return
        plan = dataclasses.replace(plan, slots=math.ceil(plan.slots / 2))


def _costs(model: Decoder, mesh: ModelMesh | None, request: Request) -> _Costs:
    def devices(role: str) -> int:
        return 1 if mesh is None else mesh.devices(role)

    def size(tree: Any) -> float:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) / devices("heads")

    def copied(weights: Any) -> float:
        """Stacks of experts are never merged, so only a cast or a rounding copies them."""
        if isinstance(weights, NF4):
            return size(weights) / itemsize * (len(weights.shape) < 3)
        if weights.ndim < 3:
            return weights.size / devices("heads")
        share = max(weights.dtype != model.dtype, rounds_experts / itemsize)
        return weights.size / devices("experts") * share

    length = request.length + request.steps
    states, parameters = _one_row_and_weights.eval_shape(model, length)
    token: dict[int | None, float] = {}
    state = 0.0
    for each in jax.tree.leaves(states, is_leaf=is_attention):
        if is_attention(each):
            token[each.window] = token.get(each.window, 0) + size(each) / length
        else:
            state += size(each)
    config, itemsize = model.config, np.dtype(model.dtype).itemsize
    width = max(config.mlp_widths.values(), default=0) / devices("heads")
    width += config.num_experts_per_tok * config.moe_intermediate_size
    stacks = (each for _, each in nnx.iter_modules(model) if isinstance(each, Experts))
    rounds_experts = any(each.matmul_dtype is not None for each in stacks)
    floats = [each for each in parameters if not isinstance(each, NF4)]
    return _Costs(
        token,
        state,
        sum(map(copied, parameters)) * itemsize / devices("features"),
        any(each.dtype != model.dtype for each in floats if each.ndim > 1),
        2 * itemsize * (3 * width + (8 + config.num_experts_per_tok) * config.hidden_size),
        _TOWER_BYTES_A_BYTE * (request.vision_bytes or 0),
        24 + 16 * request.returns_routing * len(config.expert_layers) * config.num_experts_per_tok,
        config.vocab_size,
    )


@functools.partial(jax.jit, static_argnums=1)  # So that later calls find these shapes cached.
def _one_row_and_weights(model: Decoder, length: int) -> tuple[Any, list[Any]]:
    packed = [each[...] for _, each in nnx.iter_modules(model) if isinstance(each, FourBit)]
    others = nnx.Not(nnx.Any(nnx.LoRAParam, lambda path, _: path[-1] == "scales"))
    weights = nnx.state(model, nnx.All(nnx.Param, others))
    return model.init_cache(1, length).layers, jax.tree.leaves(weights) + packed
