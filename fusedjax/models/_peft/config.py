"""Reads an adapter_config.json, and answers what PEFT would make of it."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, Self

from fusedjax.models._checkpoint.hub import Source
from fusedjax.models._checkpoint.reading import ADAPTER_CONFIG, read_json
from fusedjax.models._checkpoint.staging import list_files

# These change nothing that a loaded adapter computes.
_IGNORED = {
    *("auto_mapping", "inference_mode", "fan_in_fan_out", "runtime_config"),
    *("megatron_config", "megatron_core", "qalora_group_size", "modules_to_tie"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION"),
    "bias": ("none",),
    # The others, such as PiSSA's and LoftQ's, change the base's weights or freeze a factor.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
}
_FEATURES = {"use_dora": "DoRA", "use_qalora": "QA-LoRA", "alora_invocation_tokens": "aLoRA"}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_regex(value: Any) -> bool:
    try:
        return isinstance(value, str) and re.compile(f"({value})") is not None
    except re.error:
        return False


def _is_a(kind: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is kind


def _list_of(test: Callable[[Any], bool], or_one: Any = None) -> Callable[[Any], bool]:
    return lambda value: all(map(test, value)) if type(value) is list else or_one and or_one(value)


def _patterns_to(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: type(value) is dict and all(_is_regex(x) and test(value[x]) for x in value)


_NAMES = "a list of names", _list_of(_is_a(str))
_NAMES_OR_REGEX = "a list of names or a regular expression", _list_of(_is_a(str), _is_regex)
_FLAG = "true or false", _is_a(bool)
_FORMS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "base_model_name_or_path": ("a string", _is_a(str)),
    "peft_version": ("a string", _is_a(str)),
    "revision": ("a string", _is_a(str)),
    "r": ("a positive integer", _is_rank),
    "lora_alpha": ("a number", _is_number),
    "lora_dropout": ("at least 0 and below 1", lambda x: _is_number(x) and 0 <= x < 1),
    "use_rslora": _FLAG,
    "rank_pattern": ("a map from regular expressions to ranks", _patterns_to(_is_rank)),
    "alpha_pattern": ("a map from regular expressions to numbers", _patterns_to(_is_number)),
    "target_modules": _NAMES_OR_REGEX,
    "exclude_modules": _NAMES_OR_REGEX,
    "target_parameters": _NAMES,
    "modules_to_save": _NAMES,
    "layers_to_transform": ("one or more integers", _list_of(_is_a(int), _is_a(int))),
    "layers_pattern": ("one or more names", _list_of(_is_regex, _is_regex)),
    "ensure_weight_tying": _FLAG,
}


@dataclasses.dataclass(frozen=True)
class AdapterConfig:
    """The checked settings, with PEFT's names and defaults. Methods take transformers' names."""

    base_model_name_or_path: str | None = None
    peft_version: str = ""
    revision: str | None = None
    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    use_rslora: bool = False
    rank_pattern: dict[str, int] = dataclasses.field(default_factory=dict)
    alpha_pattern: dict[str, float] = dataclasses.field(default_factory=dict)
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    target_parameters: list[str] = dataclasses.field(default_factory=list)
    modules_to_save: list[str] = dataclasses.field(default_factory=list)
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    ensure_weight_tying: bool = False

    @classmethod
    def read(cls, source: Source) -> Self:
        if not source.has(ADAPTER_CONFIG):
            raise FileNotFoundError(
                f"A PEFT adapter must have an {ADAPTER_CONFIG}, and {source.name} has none. Pass "
                "the folder that `save_adapter` or PEFT wrote, or use `from_pretrained`."
            )
        settings = read_json(list_files(source.folder)[ADAPTER_CONFIG])
        if (kind := settings.pop("peft_type", None)) != "LORA":
            raise ValueError(
                f'A PEFT adapter\'s `peft_type` must be "LORA". {source.name} has '
                f"{json.dumps(kind)}. Merge the adapter with PEFT, and load the result."
            )
        settings = {name: value for name, value in settings.items() if value is not None}
        for name, value in settings.items():
            _check(name, value)
        return cls(**{name: settings[name] for name in settings.keys() & _FORMS.keys()})

    @property
    def transposes_stacks(self) -> bool:
        """Whether its PEFT took the outputs of a stack of experts for the inputs."""
        version = tuple(map(int, re.findall(r"\d+", self.peft_version)[:3]))
        return () < version < (0, 19, 1)

    def rank(self, name: str) -> int:
        return _first_match(self.rank_pattern, name, self.r)

    def alpha(self, name: str) -> float:
        return _first_match(self.alpha_pattern, name, self.lora_alpha)

    def divisor(self, rank: int) -> float:
        """Returns what `alpha` is divided by."""
        return math.sqrt(rank) if self.use_rslora else rank

    def saves(self, name: str) -> bool:
        """Returns whether a parameter or a module lies within `modules_to_save`."""
        return any(f".{each}." in f".{name}." for each in self.modules_to_save)

    def targets_parameter(self, name: str) -> bool:
        return _ends_with_any(name, self.target_parameters)

    def targets_module(self, name: str) -> bool:
        """Returns whether a projection of one of the decoder's layers should have an adapter."""
        targets = self.target_modules
        if self.saves(name) or _selects(self.exclude_modules or [], name):
            return False
        if targets is None:  # PEFT's default for these families
            targets = [] if self.target_parameters else ["q_proj", "v_proj"]
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or _selects(targets, name)
        return name in targets or (_selects(targets, name) and self._is_in_chosen_layer(name))

    def _is_in_chosen_layer(self, name: str) -> bool:
        if self.layers_to_transform in (None, []):
            return True
        lists = "|".join(_as_list(self.layers_pattern or "layers"))
        numbers = "|".join(map(str, _as_list(self.layers_to_transform)))
        return re.search(rf"(^|\.)({lists})\.({numbers})\.", name) is not None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _ends_with_any(name: str, ends: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{each}") for each in ends)


def _selects(targets: str | list[str], name: str) -> bool:
    if isinstance(targets, str):
        return re.fullmatch(targets, name) is not None
    return _ends_with_any(name, targets)


def _first_match(patterns: dict[str, Any], name: str, default: Any) -> Any:
    matches = (each for each in patterns if re.fullmatch(rf"(.*\.)?({each})", name))
    return next((patterns[each] for each in matches), default)


def _check(name: str, value: Any) -> None:
    came = json.dumps(value)
    if name in _FORMS:
        form, fits = _FORMS[name]
        if not fits(value):
            raise ValueError(
                f"The adapter's `{name}` must be {form}. Received {came}. Repair its "
                f"{ADAPTER_CONFIG}."
            )
        return
    # A key that is unknown here may be a newer PEFT's, and change what the adapter computes.
    is_supported = value in _CHOICES[name] if name in _CHOICES else not value or name in _IGNORED
    if not is_supported:
        allowed = " or ".join(map(json.dumps, _CHOICES.get(name, ()))) or "unset"
        raise ValueError(
            f"The adapter's `{name}` must be {allowed}. Received {came}, and fusedjax does not "
            f"implement {_FEATURES.get(name, 'that')}. Merge the adapter with PEFT and load the "
            f"result or, if the adapter can do without it, remove it from {ADAPTER_CONFIG}."
        )
