"""A small Qwen3.5, and batches in the form that transformers' processor gives them."""

import numpy as np

from fusedjax import models
from tests.models.helpers import TINY, tiny_model

TEXT = TINY | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "intermediate_size": 38,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 30.0,
        "partial_rotary_factor": 0.75,
        "mrope_section": [3, 2, 1],
        "mrope_interleaved": True,
    },
}
IMAGE, VIDEO, WIDTH = 129, 130, 3 * 2 * 2 * 2
MULTIMODAL = {
    "model_type": "qwen3_5",
    "text_config": TEXT,
    "vision_config": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 22,
        "num_heads": 2,
        "patch_size": 2,
        "num_position_embeddings": 25,
        "out_hidden_size": TEXT["hidden_size"],
    },
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
}

# A number is that many text tokens, a pair an image's grid, and a triple a video's.
ROWS = {
    "text": [[9], [5]],
    "image": [[2, (4, 6), 3], [1, (8, 2), 2, (2, 2), 1]],
    "video": [[1, (3, 2, 4), 2], [2, (2, 4, 4), 1]],
    "mixed": [[1, (2, 2, 4), 2, (6, 4), 2], [7]],
}


def small_qwen(settings=MULTIMODAL, **options):
    """Its decays are weak, or no state would last beyond a token."""
    model = tiny_model(**settings, **options)
    model.layers[0].linear_attn.A_log[...] -= 3
    return model


def processed(rows, length=18, side="right", seed=0):
    rng, lines, grids = np.random.default_rng(seed), [], {IMAGE: [], VIDEO: []}
    for row in rows:
        ids = []
        for item in row:
            if isinstance(item, int):
                ids += rng.integers(1, IMAGE, item).tolist()
                continue
            kind, grid = (IMAGE, (1, *item)) if len(item) == 2 else (VIDEO, item)
            grids[kind].append(grid)
            # A timestamp comes before each of a video's frames.
            ids += grid[0] * ([7] * (kind == VIDEO) + [kind] * (grid[1] * grid[2] // 4))
        lines.append(np.pad(ids, (0, length - len(ids))[:: 1 if side == "right" else -1]))
    ids = np.stack(lines)
    output = {"input_ids": ids, "attention_mask": (ids != 0).astype(int)}
    output["mm_token_type_ids"] = (ids == IMAGE) + 2 * (ids == VIDEO)
    for kind, name, pixels in (
        (IMAGE, "image", "pixel_values"),
        (VIDEO, "video", "pixel_values_videos"),
    ):
        if grids[kind]:
            output[f"{name}_grid_thw"] = np.array(grids[kind])
            output[pixels] = rng.standard_normal((np.prod(grids[kind], 1).sum(), WIDTH), np.float32)
    return output


def arguments(model, output, patch_budget=40):
    vision = models.prepare_vision(output, patch_budget=patch_budget, model=model)
    return {
        "tokens": output["input_ids"],
        "segment_ids": output["attention_mask"],
        "vision": vision,
    }
