"""Matches the tensors of a PEFT adapter with a model, and changes neither."""

import collections
import re
from typing import NamedTuple

import numpy as np

from fusedjax.models._checkpoint import experts, weights
from fusedjax.models._checkpoint.matching import FLOAT_FORMATS, listed, shortened
from fusedjax.models._checkpoint.reading import StoredTensor
from fusedjax.models._common.checkpoint_format import CheckpointFormat, ParameterPath
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.sites import Site, StackSite, sites
from fusedjax.models._peft import factors
from fusedjax.models._peft.config import AdapterConfig
from fusedjax.models._peft.factors import PREFIX, Factors
from fusedjax.models._tuning import whole_modules
from fusedjax.models._tuning.whole_modules import HEAD_KERNEL, TABLE
from fusedjax.nnx.linear import FourBit

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
# PEFT's wrappers keep the base's own tensors under these.
_BASE = re.compile(r"\.(base_layer|original_module)(?=\.|$)")
_DECODER = CheckpointFormat().prefixes("").keys()


class Contents(NamedTuple):
    """What an adapter holds.

    Attributes:
        adapters: Each site's factors, by its name.
        whole: The parameters that it replaces. A tied model's head is here only if it is untied.
        unties: Whether a tied model's head and embedding then differ.
    """

    adapters: dict[str, Factors]
    whole: dict[ParameterPath, StoredTensor]
    unties: bool


def match(model: Decoder, config: AdapterConfig, tensors: list[StoredTensor]) -> Contents:
    """Returns the adapter's contents, or raises an error that lists what does not fit."""
    matcher = _Matcher(model, config, tensors)
    adapters, (whole, unties) = matcher.adapters(), matcher.whole()
    faults = [f"{kind}: {listed(names, 4)}." for kind, names in matcher.faults.items()]
    if faults or not adapters:
        base = config.base_model_name_or_path
        raise ValueError(
            "An adapter must fit the model, and hold what its config describes. "
            f"{' '.join(faults) or 'It has no LoRA factors.'} Check that it was made for this "
            f"model{f': it names {base!r} as its base' if base else ''}."
        )
    return Contents(adapters, whole, unties)


class _Matcher:
    def __init__(self, model: Decoder, config: AdapterConfig, tensors: list[StoredTensor]) -> None:
        self.model, self.config = model, config
        self.sites = {each.name: each for each in sites(model)}
        self.expert_names = model._CHECKPOINT.expert_names(model.origin.settings["model_type"])
        self.faults: dict[str, list[str]] = collections.defaultdict(list)
        self.pairs: dict[str, dict[str, StoredTensor]] = collections.defaultdict(dict)
        self.others: dict[str, StoredTensor] = {}
        for tensor in tensors:
            name = tensor.name.removeprefix(PREFIX)
            if ".lora_embedding_" in name:
                raise ValueError(
                    f"Only projections take adapters. Received `{tensor.name}`, which adapts an "
                    "embedding. Merge the adapter with PEFT, and load the result."
                )
            if tensor.format not in FLOAT_FORMATS:
                self.faults["Not floats"].append(name)
            elif found := _FACTOR.fullmatch(name):
                self.pairs[found[1]][found[2]] = tensor
            elif ".modules_to_save." not in name:  # That is a second copy of a trained table.
                self.others[name] = tensor

    def adapters(self) -> dict[str, Factors]:
        found: dict[str, Factors] = {}
        by_expert: dict[str, dict[tuple[int, int], Factors]] = collections.defaultdict(dict)
        seen: set[str] = set()
        for module, pair in self.pairs.items():
            if shortened(module).split(".")[0] in self.model._CHECKPOINT.towers:
                # PEFT's targets reach the towers too, and training on text leaves those at 0.
                if "B" not in pair or pair["B"].read().any():
                    self.faults["Trained in a tower, which does not run here"].append(module)
                continue
            site, expert, projection = self._place(module, pair)
            if site is None:
                self.faults["No such projection"].append(module)
                continue
            seen.add(site.name)
            shape, name, is_transposed = site.shape, module, False
            if expert is not None:
                group = self.expert_names.by_stack[experts.STACKS.index(site.path[-1])]
                shape = shape[1], shape[2] // len(group)
            elif isinstance(site, StackSite):
                name = f"{_BASE.sub('', module)}.{site.path[-1]}"
                is_transposed = self._is_transposed(shape, pair)
                shape = (shape[0], shape[2], shape[1]) if is_transposed else shape
            elif self.config.targets_parameter(f"{module}.weight"):
                name = f"{module}.weight"
            if (read := self._read(module, pair, shape, name)) is None:
                continue
            if site.name in found or (expert is None and site.name in by_expert):
                self.faults["Stored twice"].append(module)
            elif expert is None:
                read = read.transposed() if is_transposed else read
                if self.expert_names.alternates and site.path[-1] == experts.STACKS[0]:
                    read = read._replace(second=experts.gates_first(read.second))
                found[site.name] = read
            else:
                by_expert[site.name][expert, group.index(projection) * shape[1]] = read
        self._check_targets(seen)
        return found | {x: factors.stacked(self.sites[x].shape, by_expert[x]) for x in by_expert}

    def whole(self) -> tuple[dict[ParameterPath, StoredTensor], bool]:
        model, parameters = self.model, whole_modules.base_parameters(self.model)
        is_tied = model.lm_head is None
        paths = {model._CHECKPOINT.short_name(x): x for x in (*parameters, HEAD_KERNEL)}
        trained, copies = {}, []
        for name, tensor in self.others.items():
            if self.config.saves(name) and not _BASE.search(name):
                trained[shortened(name)] = tensor
            else:
                copies.append((shortened(_BASE.sub("", name)), tensor))
        trained = experts.stacked(trained, self.expert_names)

        def path_of(name: str, tensor: StoredTensor) -> ParameterPath | None:
            if (path := paths.get(name)) is None:
                self.faults["No such parameter"].append(tensor.name)
                return None
            own = TABLE if is_tied and path == HEAD_KERNEL else path
            if tensor.shape != (shape := weights.stored_shape(own, parameters[own].shape)):
                self.faults["Wrong shape"].append(f"{tensor.name} is {tensor.shape}, not {shape}")
                return None
            return path

        found = {path: trained[x] for x in trained if (path := path_of(x, trained[x]))}
        whole_modules.check_trainable(parameters, found)
        stays_tied = is_tied and self.config.ensure_weight_tying and TABLE in found
        for name, path in paths.items():
            is_needed = path[0] in _DECODER and not (stays_tied and path == HEAD_KERNEL)
            if is_needed and name not in trained and self.config.saves(self._as_stored(name)):
                self.faults["Missing"].append(name)
        if stays_tied and HEAD_KERNEL in found:
            copies.append((model._CHECKPOINT.short_name(HEAD_KERNEL), found.pop(HEAD_KERNEL)))
        # PEFT saves the base's head beside an adapter on it, and would load it over the model's.
        for name, tensor in copies:
            if (path := path_of(name, tensor)) is None:
                continue
            own = TABLE if is_tied and path == HEAD_KERNEL else path
            if stays_tied and path == HEAD_KERNEL and not _BASE.search(tensor.name):
                is_same = _is_rounding_of(tensor, found[TABLE].read())
            else:
                is_same = not isinstance(parameters[own], FourBit) and _is_rounding_of(
                    tensor, weights.stored_values(own, parameters[own][...])
                )
            if not is_same:
                self.faults["Neither the model's nor in `modules_to_save`"].append(tensor.name)
        return found, is_tied and not stays_tied and (TABLE in found or HEAD_KERNEL in found)

    def _place(
        self, module: str, pair: dict[str, StoredTensor]
    ) -> tuple[Site | None, int | None, str]:
        """Returns a module's site and, if it is one expert's projection, which of whose."""
        name = shortened(module).replace(f".{self.expert_names.block}.", ".mlp.")
        found = re.fullmatch(r"(.+\.experts)(?:\.base_layer|\.(\d+)\.(\w+))?", name)
        if found is None:
            site = self.sites.get(name)
            return None if isinstance(site, StackSite) else site, None, ""
        gate_up, down = (self.sites.get(f"{found[1]}.{each}") for each in experts.STACKS)
        if gate_up is None:
            return None, None, ""
        if found[2] is None:
            # PEFT names a stack only by how deep its wrapper lies. No shape fits both.
            is_gate_up = name != found[1] or sorted(_sizes(pair)) == sorted(gate_up.shape[1:])
            return gate_up if is_gate_up else down, None, ""
        if int(found[2]) >= gate_up.shape[0] or found[3] not in self.expert_names.projections:
            return None, None, ""
        site = gate_up if found[3] in self.expert_names.by_stack[0] else down
        return site, int(found[2]), found[3]

    def _is_transposed(self, shape: tuple[int, ...], pair: dict[str, StoredTensor]) -> bool:
        """The shapes say which way round a stack's factors are, unless it is square."""
        if shape[1] == shape[2]:
            return self.config.transposes_stacks and not self.expert_names.alternates
        return _sizes(pair) == (shape[2], shape[1])

    def _read(
        self, module: str, pair: dict[str, StoredTensor], shape: tuple[int, ...], name: str
    ) -> Factors | None:
        """`name` is what the config's patterns see."""
        rank = self.config.rank(name)
        for which, wanted in zip("AB", factors.stored_shapes(shape, rank), strict=True):
            if which not in pair:
                self.faults["Missing"].append(f"{module}.lora_{which}")
                return None
            if (came := pair[which].shape) != wanted:
                self.faults["Wrong shape"].append(f"{module}.lora_{which} is {came}, not {wanted}")
                return None
        a, b = (pair[which].read().astype(np.float32) for which in "AB")
        scale = self.config.alpha(name) / self.config.divisor(rank)
        return factors.from_stored(a, b, shape[:-2], scale)

    def _check_targets(self, seen: set[str]) -> None:
        """Tells an adapter for fewer layers of the same width from one for some of the layers."""
        for site in self.sites.values():
            if site.path[0] != "layers":
                continue
            name, is_stack = self._as_stored(site.name), isinstance(site, StackSite)
            is_target = self.config.targets_parameter(name if is_stack else f"{name}.weight")
            # Older adapters reach the experts and the router by names that no site has.
            if not is_stack and not site.is_bare_router:
                is_target |= self.config.targets_module(name)
                if site.name in seen and not is_target:
                    self.faults["Not among the config's targets"].append(name)
            if is_target and site.name not in seen:
                self.faults["Missing"].append(name)

    def _as_stored(self, name: str) -> str:
        """Returns a short name with the prefix of the class that the adapter was trained on."""
        for each in (*self.pairs, *self.others) if not name.startswith("lm_head") else ():
            if (short := shortened(each)).startswith(("layers.", "embed_tokens.", "norm.")):
                return each.removesuffix(short) + name
        return weights.full_namer(self.model)(name)


def _sizes(pair: dict[str, StoredTensor]) -> tuple[int, ...]:
    """Returns the inputs and outputs that two factors have."""
    return (*pair["A"].shape[1:], *pair["B"].shape[:1]) if len(pair) == 2 else ()


def _is_rounding_of(tensor: StoredTensor, values: np.ndarray) -> bool:
    """Either may have passed through bfloat16 or float16. A table is compared in parts."""
    parts = (slice(at, min(at + 4096, len(values))) for at in range(0, len(values), 4096))
    pairs = ((tensor.read((rows,)), values[rows]) for rows in parts)
    return all(np.allclose(np.float32(x), np.float32(y), rtol=2**-7, atol=1e-7) for x, y in pairs)
