"""What a model keeps of its checkpoint besides the weights, so that a save can restore it."""

import dataclasses
import json
from typing import Any


@dataclasses.dataclass(frozen=True, repr=False)
class Origin:
    """A config.json's text, and the names and contents of the files that go with it.

    The contents are held, not their paths, because the folder may be gone by the time of a save.
    Text and tuples, because Flax hashes a module's static attributes.
    """

    config_json: str
    companions: tuple[tuple[str, bytes], ...] = ()

    @property
    def settings(self) -> dict[str, Any]:
        """A fresh copy of the config, with the keys that fusedjax does not read."""
        return json.loads(self.config_json)

    def __repr__(self) -> str:
        return f"Origin({', '.join(['config.json', *dict(self.companions)])})"
