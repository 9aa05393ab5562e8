"""Imports of the packages that only `fusedjax[models]` brings."""

import importlib
from types import ModuleType


def require(package: str, purpose: str) -> ModuleType:
    """Imports `package`, or says how to get it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs `{package}`, which could not be imported ({error}). Install "
            f"fusedjax with its `models` extra, or run `pip install {package.partition('.')[0]}`."
        ) from error
