"""Maps the tensors of a file that `torch.save` wrote, without PyTorch and running none of it.

Such a file is an uncompressed zip. It has a member for each block of memory, and a pickle that
says which view of which block each tensor is.
"""

import collections
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

_STORAGES = {
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "IntStorage": "int32",
    "LongStorage": "int64",
}


def map_tensors(file: Path) -> dict[str, np.ndarray]:
    """Returns views of the file. Values are read only when they are used."""
    try:
        with zipfile.ZipFile(file) as archive:
            tensors = _Reader(file, archive).load()
        if not all(isinstance(each, np.ndarray) for each in tensors.values()):
            raise pickle.UnpicklingError("it holds more than tensors")
    except OSError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(
            f"{file} must be a whole state dictionary from `torch.save`. Reading it gave: {error}. "
            "Download it again, or load it with transformers and save it as safetensors."
        ) from error
    return dict(tensors)


class _Reader(pickle.Unpickler):
    def __init__(self, file: Path, archive: zipfile.ZipFile) -> None:
        self.archive, self.contents = archive, np.memmap(file, np.uint8, "r")
        self.root = archive.namelist()[0].split("/")[0]
        super().__init__(archive.open(f"{self.root}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        """A pickle can call only what this returns."""
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _view(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")

    def persistent_load(self, identifier: Any) -> np.ndarray:
        _, dtype, key, *_ = identifier
        member = self.archive.getinfo(f"{self.root}/data/{key}")
        if member.compress_type != zipfile.ZIP_STORED or dtype not in _STORAGES.values():
            raise pickle.UnpicklingError(f"{member.filename} is not plain numbers")
        # A member's header has 30 bytes, which end with the lengths of two fields that follow.
        start = member.header_offset + 30
        start += sum(struct.unpack("<HH", self.contents[start - 4 : start].tobytes()))
        return self.contents[start : start + member.file_size].view(jnp.dtype(dtype))


def _view(block: np.ndarray, offset: int, shape: Any, strides: Any) -> np.ndarray:
    # NumPy checks that the view lies within the block.
    size = block.itemsize
    steps = [each * size for each in strides]
    return np.ndarray(shape, block.dtype, block.view(np.uint8), offset * size, steps)
