"""Checkpoints that hold a tensor for each expert, where the model holds them stacked."""

import collections
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from fusedjax.models._checkpoint.reading import StoredTensor
from fusedjax.models._common.checkpoint_format import ExpertNames

STACKS = "gate_up_proj", "down_proj"


@dataclasses.dataclass(frozen=True)
class _Stack(StoredTensor):
    """`[experts, rows, columns]`. An expert's rows are those of its tensors, one after another."""

    members: tuple[tuple[StoredTensor, ...], ...] = ()

    def read(self, part: tuple[slice, ...] | None = None) -> np.ndarray:
        experts, rows, columns = map(slice.indices, part or 3 * (slice(None),), self.shape)

        def of_expert(tensors: tuple[StoredTensor, ...]) -> Iterator[np.ndarray]:
            for place, tensor in enumerate(tensors):
                start, stop = (
                    np.clip(at - place * tensor.shape[0], 0, tensor.shape[0]) for at in rows[:2]
                )
                if start < stop:
                    yield tensor.read((slice(int(start), int(stop)), slice(*columns[:2])))

        return np.stack([np.concatenate([*of_expert(self.members[at])]) for at in range(*experts)])

    def four_bit(self) -> tuple[StoredTensor, StoredTensor] | None:
        held: Any = [[tensor.four_bit() for tensor in expert] for expert in self.members]
        if not all(map(all, held)):
            return None

        def stack_of(which: int) -> _Stack:
            members = tuple(tuple(pair[which] for pair in expert) for expert in held)
            shape = *self.shape[:2], members[0][0].shape[1]
            return _Stack(self.file, self.name, shape, members[0][0].format, members=members)

        return stack_of(0), stack_of(1)


@dataclasses.dataclass(frozen=True)
class _Unwoven(StoredTensor):
    """A stack or its bias, which is stored as `ExpertNames.alternates` says, in the usual order."""

    stored: Any = None
    has_gates: bool = False

    def read(self, part: tuple[slice, ...] | None = None) -> np.ndarray:
        experts, outputs, *inputs = part or len(self.shape) * (slice(None),)
        values = self.stored.read((experts, *inputs, slice(None)))
        values = gates_first(values) if self.has_gates else values
        return np.ascontiguousarray(values[..., outputs].swapaxes(1, -1))


def gates_first(array: np.ndarray) -> np.ndarray:
    """Reorders a last axis along which the gate and `up` take turns."""
    return np.concatenate([array[..., ::2], array[..., 1::2]], axis=-1)


def alternating(array: np.ndarray) -> np.ndarray:
    """Undoes `gates_first`."""
    return np.stack(np.split(array, 2, axis=-1), axis=-1).reshape(array.shape)


def as_stored(name: str, names: ExpertNames, values: np.ndarray) -> np.ndarray:
    """Returns a tensor of the usual order in that of the checkpoint."""
    if not (names.alternates and ".experts." in name):
        return values
    values = values.swapaxes(1, -1)
    return np.ascontiguousarray(alternating(values) if STACKS[0] in name else values)


def stacked(tensors: dict[str, StoredTensor], names: ExpertNames) -> dict[str, StoredTensor]:
    """Returns the tensors under the model's short names, with each layer's experts as two."""
    pattern = re.compile(rf"(.*\.experts)\.(\d+)\.({'|'.join(names.projections)})\.weight")
    found: dict[str, StoredTensor] = {}
    layers: dict[str, dict[tuple[int, str], StoredTensor]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        name = name.replace(f".{names.block}.", ".mlp.")
        if match := pattern.fullmatch(name):
            layers[match[1]][int(match[2]), match[3]] = tensor
        elif names.alternates and ".experts." in name and len(tensor.shape) > 1:
            shape = tensor.shape[0], *tensor.shape[:0:-1]
            how: Any = {"stored": tensor, "has_gates": STACKS[0] in name}
            _add_once(found, name, _Unwoven(tensor.file, tensor.name, shape, tensor.format, **how))
        else:
            _add_once(found, name, tensor)
    for layer, own in layers.items():
        count = len({expert for expert, _ in own})
        for stack, projections in zip(STACKS, names.by_stack, strict=True):
            _add_once(found, f"{layer}.{stack}", _stack(layer, own, count, projections))
    return found


def slices(name: str, shape: tuple[int, ...], names: ExpertNames) -> Iterator[tuple[str, tuple]]:
    """Yields the name that a save gives each part of a tensor, and that part's index."""
    layer, _, last = name.rpartition(".")
    if not layer.endswith(".experts") or names.saves_stacks:
        is_router = name.endswith(".mlp.gate.weight")
        yield name.replace(".mlp.", f".{names.block}.") if is_router else name, ()
        return
    layer = layer.replace(".mlp.", f".{names.block}.")
    projections = names.by_stack[STACKS.index(last)]
    rows = shape[1] // len(projections)
    for expert in range(shape[0]):
        for place, projection in enumerate(projections):
            yield (
                f"{layer}.{expert}.{projection}.weight",
                (expert, slice(place * rows, (place + 1) * rows)),
            )


def _stack(
    layer: str, own: dict[tuple[int, str], StoredTensor], count: int, projections: tuple[str, ...]
) -> _Stack:
    keys = [[(expert, name) for name in projections] for expert in range(count)]
    for key in (key for each in keys for key in each):
        if key not in own or len(own[key].shape) != 2 or own[key].shape != own[keys[0][0]].shape:
            came = f"shape {own[key].shape}" if key in own else "none"
            raise ValueError(
                f"Each expert of `{layer}` must have matrices like the first's. Received {came} "
                f"for `{key[1]}` of expert {key[0]}. Check that all the shards come from the same "
                "save."
            )
    first, members = own[keys[0][0]], tuple(tuple(own[key] for key in each) for each in keys)
    shape = count, len(projections) * first.shape[0], first.shape[1]
    return _Stack(first.file, f"{layer}.*.{projections[0]}", shape, first.format, members=members)


def _add_once(found: dict[str, StoredTensor], name: str, tensor: StoredTensor) -> None:
    if found.setdefault(name, tensor) is not tensor:
        raise ValueError(
            f"A parameter must be stored once. Received both `{found[name].name}` and "
            f"`{tensor.name}`. Check that all the shards come from the same save."
        )
