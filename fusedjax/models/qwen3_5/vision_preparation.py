"""Lays a processor's patches out by row, on the host, where a mismatch can raise."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from fusedjax._base import checks
from fusedjax.models._common.decoder import Decoder
from fusedjax.models.qwen3_5.config import PatchFormat
from fusedjax.models.qwen3_5.vision_inputs import Vision


class _MediaKeys(NamedTuple):
    """The processor's keys for images or videos, and their value in `mm_token_type_ids`."""

    name: str
    pixels: str
    grids: str
    token_type: int


_KINDS = (
    _MediaKeys("image", "pixel_values", "image_grid_thw", 1),
    _MediaKeys("video", "pixel_values_videos", "video_grid_thw", 2),
)


class _Frame(NamedTuple):
    row: int
    start: int
    grid: tuple[int, int]
    patches: np.ndarray


def prepare_vision(
    processor_output: Mapping[str, Any], *, patch_budget: int, model: Decoder | None = None
) -> Vision:
    """Returns a batch's images and videos as a model's `vision`. Call it outside `jit`.

    Args:
        processor_output: What transformers' processor returns, as NumPy arrays or CPU tensors:
            `input_ids`, and any of `pixel_values`, `image_grid_thw`, `pixel_values_videos`,
            `video_grid_thw` and `mm_token_type_ids`. To pack rows, put the packed ids here, and
            keep the images in the order of their placeholders.
        patch_budget: The most patches that one row may have. Every row is padded to it, so all
            batches of one size, with images or without, share a compiled program.
        model: For its size of patch and its placeholders' ids. The published Qwen3.5 models have
            those that are the default.

    Returns:
        A pytree of NumPy arrays, each of which starts with the batch axes of `input_ids`.

    Raises:
        ValueError: If the placeholders, grids and patches disagree, or a row is over the budget.
    """
    if not isinstance(processor_output, Mapping) or "input_ids" not in processor_output:
        raise TypeError(
            "`processor_output` must be a dictionary with `input_ids`. Received "
            f"{checks.describe(processor_output)}. Pass all that the processor returned."
        )
    budget, patch_format = checks.size("patch_budget", patch_budget), _format_of(model)
    ids, merge = np.asarray(processor_output["input_ids"]), patch_format.spatial_merge_size
    rows = math.prod(ids.shape[:-1])
    frames: list[_Frame] = []
    for kind in _KINDS:
        is_placeholder = ids == getattr(patch_format, f"{kind.name}_token_id")
        if model is None and processor_output.get("mm_token_type_ids") is not None:
            is_placeholder = np.asarray(processor_output["mm_token_type_ids"]) == kind.token_type
        frames += _frames(
            processor_output, kind, is_placeholder.reshape(rows, ids.shape[-1]), patch_format
        )

    totals = np.zeros(max(rows, 1), int)
    for frame in frames:
        totals[frame.row] += len(frame.patches)
    if totals.max() > budget:
        raise ValueError(
            f"A row may have at most `patch_budget` patches, {budget}. Row {totals.argmax()} has "
            f"{totals.max()}. Raise the budget, or have the processor make the images smaller."
        )
    vision = _laid_out(
        sorted(frames, key=lambda each: each[:2]), rows, -(-budget // merge**2), patch_format
    )
    return jax.tree.map(lambda each: each.reshape(*ids.shape[:-1], *each.shape[1:]), vision)


def _format_of(model: Any) -> PatchFormat:
    if model is None:
        return PatchFormat()
    config = getattr(getattr(model, "config", None), "vision", None)
    if config is None:
        raise ValueError(
            f"`model` must have a vision tower. Received {checks.describe(model)}, which has none. "
            "Load a checkpoint whose `model_type` is 'qwen3_5'."
        )
    return config.patches


def _frames(
    output: Mapping[str, Any],
    kind: _MediaKeys,
    is_placeholder: np.ndarray,
    patch_format: PatchFormat,
) -> Iterator[_Frame]:
    """Gives each frame the next placeholders of its kind, which must lie together."""
    pixels, grids = _pixels_and_grids(output, kind, patch_format)
    square, places = patch_format.spatial_merge_size**2, np.argwhere(is_placeholder)
    if len(places) * square != len(pixels):
        raise ValueError(
            f"`input_ids` must have one {kind.name} placeholder for every {square} patches in "
            f"`{kind.pixels}`, which makes {len(pixels) // square}. Received {len(places)}. Check "
            "that no row was truncated, and that the ids and the patches are of one batch."
        )
    used = 0
    for number, (steps, height, width) in enumerate(grids.tolist()):
        size = height * width
        for _ in range(steps):
            (row, start), last = places[used // square], places[(used + size) // square - 1]
            if tuple(last) != (row, start + size // square - 1):
                raise ValueError(
                    f"Each frame needs one unbroken run of placeholders. That of {kind.name} "
                    f"{number} starts in row {row} at index {start}, and is shorter than "
                    f"{size // square}. Keep `{kind.grids}` in the order of the placeholders."
                )
            yield _Frame(row, start, (height, width), pixels[used : used + size])
            used += size


def _pixels_and_grids(
    output: Mapping[str, Any], kind: _MediaKeys, patch_format: PatchFormat
) -> tuple[np.ndarray, np.ndarray]:
    width, merge = patch_format.width, patch_format.spatial_merge_size
    pixels, grids = (
        np.zeros((0, columns), int) if output.get(name) is None else _on_host(output[name])
        for name, columns in ((kind.pixels, width), (kind.grids, 3))
    )
    if pixels.shape[1:] != (width,):
        raise ValueError(
            f"`{kind.pixels}` must be [patches, {width}]. Received shape {pixels.shape}. If the "
            "model's patches have another size, pass `model=`."
        )
    if (
        grids.shape[1:] != (3,)
        or grids.dtype.kind not in "iu"
        or (grids < 1).any()
        or (grids[:, 1:] % merge).any()
    ):
        raise ValueError(
            f"`{kind.grids}` must be [count, 3] positive integers, with heights and widths that "
            f"are multiples of {merge}. Received {grids.tolist()}."
        )
    if grids.prod(1).sum() != len(pixels):
        raise ValueError(
            f"`{kind.pixels}` must have the {grids.prod(1).sum()} patches that `{kind.grids}` "
            f"describes. Received {len(pixels)}. Pass both as the processor returned them."
        )
    return pixels, grids


def _on_host(array: Any) -> np.ndarray:
    # PyTorch gives NumPy no bfloat16.
    return np.asarray(
        array.float() if str(getattr(array, "dtype", "")) == "torch.bfloat16" else array
    )


def _laid_out(frames: list[_Frame], rows: int, squares: int, patch_format: PatchFormat) -> Vision:
    merge = patch_format.spatial_merge_size
    shape = rows, squares * merge**2
    vision = Vision(
        patches=np.zeros((*shape, patch_format.width), np.float32),
        frames=np.zeros(shape, np.int32),
        coordinates=np.zeros((*shape, 2), np.int32),
        grids=np.ones((*shape, 2), np.int32),
        places=np.full((rows, squares), -1, np.int32),
        merge_size=merge,
    )
    filled = np.zeros(rows, int)
    for number, (row, start, grid, patches) in enumerate(frames, 1):
        part = row, slice(filled[row], filled[row] + len(patches))
        # The processor lists the squares by rows, and then each square's patches by rows.
        square, inner = np.split(np.indices((grid[0] // merge, grid[1] // merge, merge, merge)), 2)
        vision.coordinates[part] = (square * merge + inner).reshape(2, -1).T
        vision.patches[part], vision.frames[part], vision.grids[part] = patches, number, grid
        offsets = np.arange(len(patches) // merge**2)
        vision.places[row, filled[row] // merge**2 + offsets] = start + offsets
        filled[row] += len(patches)
    return vision
