"""What a model keeps of its checkpoint besides its parameters, so that a save can restore it."""

import dataclasses
import hashlib
import json
from typing import Any, Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class CarriedTensor:
    """A tensor that is no part of the model, such as a draft head's, held in host memory."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    # `jit` compares origins on every call, and must not read a gigabyte to do so.
    digest: bytes
    data: bytes = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, name: str, array: np.ndarray) -> Self:
        data = array.tobytes()
        return cls(name, array.dtype, array.shape, hashlib.sha256(data).digest(), data)

    def read(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


@dataclasses.dataclass(frozen=True, repr=False)
class OriginalFiles:
    """A config.json's text, and the files and tensors that go with it.

    The contents are held, not their paths, because the folder may be gone by the time of a save.
    All of it is one static attribute, so no device, gradient or optimizer ever sees it. Flax
    hashes those, which is why it is text and tuples.

    Attributes:
        config_json: The config as it came.
        companions: The names and contents of the folder's other files.
        corrections_json: Where the model departs from the config, because the tensors do.
        carried: The tensors that are not parameters.
        side_files: The bytes of each safetensors file that is no part of the weights.
        source: The Hub id or the absolute folder that it was loaded from, which an adapter names.
            It is compared too, or `jit` could hand one model back with another's.
        revision: The Hub's revision, if one was asked for.
    """

    config_json: str
    companions: tuple[tuple[str, bytes], ...] = ()
    corrections_json: str = "{}"
    carried: tuple[CarriedTensor, ...] = ()
    side_files: tuple[CarriedTensor, ...] = ()
    source: str | None = None
    revision: str | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """A fresh copy of the model's config, with the keys that fusedjax does not read."""
        return json.loads(self.config_json) | json.loads(self.corrections_json)

    def __repr__(self) -> str:
        return f"OriginalFiles({', '.join(['config.json', *dict(self.companions)])})"
