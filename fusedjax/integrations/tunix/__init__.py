"""Losses for Tunix's fine-tuning trainer and GRPO learners that never hold the whole logits."""

try:
    import tunix  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"`fusedjax.integrations.tunix` needs Tunix, which could not be imported ({error}). Run "
        "`pip install 'google-tunix>=0.1.8'` with Python 3.12 or newer."
    ) from error

from fusedjax.integrations.tunix._grpo import make_grpo_loss
from fusedjax.integrations.tunix._head import head_of
from fusedjax.integrations.tunix._sft import make_sft_loss

__all__ = ["head_of", "make_grpo_loss", "make_sft_loss"]
