"""The one real checkpoint that tests download."""

import os
import urllib.request

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def why_unavailable():
    """Returns the reason that it cannot be loaded, if there is one."""
    hub = pytest.importorskip("huggingface_hub")
    if hub.try_to_load_from_cache(SMOLLM2, "model.safetensors") is not None:
        return None
    if os.environ.get("HF_HUB_OFFLINE"):
        return f"{SMOLLM2} is not in the cache, and HF_HUB_OFFLINE is set"
    try:
        # The Hub's own client would retry for a long time.
        urllib.request.urlopen(hub.hf_hub_url(SMOLLM2, "config.json"), timeout=5).close()
    except OSError as error:
        return f"{SMOLLM2} is not in the cache, and cannot be downloaded: {error}"
    return None
