"""The loss of Tunix's fine-tuning trainer."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from tunix.sft.utils import LossOutput, WeightedMetric

from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._base.axes import check as check_axes
from fusedjax._runtime.implementation import Implementation, check_name
from fusedjax.integrations.tunix import _axes
from fusedjax.integrations.tunix._head import head_input, head_of
from fusedjax.losses.cross_entropy import linear_cross_entropy
from fusedjax.losses.labels import shift_labels


def make_sft_loss(
    *,
    chunk_size: int | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> Callable[..., LossOutput]:
    """Returns `PeftTrainer`'s default loss, without the whole logits, for its `with_loss_fn`.

    Args:
        chunk_size: How many tokens are worked on at once. It changes nothing but rounding.
        axes: The mesh axes that split the tokens and the head. By default, as the model's
            sharding config says for the current mesh.
        implementation: `"triton"`, `"xla"`, or `None` for the faster one that can run.

    Returns:
        `loss_fn(model, input_tokens, input_mask, positions, attention_mask, images=None)`. Its
        `LossOutput` holds the next tokens' summed cross-entropy, each weighted by its
        `input_mask`, and the sum of those weights.
    """
    checks.positive_size("chunk_size", chunk_size)
    check_axes(axes)
    check_name(implementation)

    # The trainer's `nnx.value_and_grad` takes no keyword-only argument, and so no `partial`.
    def sft_loss(
        model: nnx.Module,
        input_tokens: jax.Array,
        input_mask: jax.Array,
        positions: jax.Array,
        attention_mask: jax.Array,
        images: jax.Array | None = None,
    ) -> LossOutput:
        head = head_of(model)
        checks.same_shape("input_mask", input_mask, "input_tokens", input_tokens.shape)
        vision = {} if images is None else {"images": images}
        hidden, _ = model(
            input_tokens, positions, None, attention_mask, skip_lm_head=True, **vision
        )
        # Tunix gives no loss to an id past the vocabulary, such as an image's placeholder.
        is_target = (input_mask != 0) & (input_tokens < head.vocab_size)
        total = linear_cross_entropy(
            head_input(model, head, hidden),
            head,
            shift_labels(input_tokens, where=is_target),
            weights=jnp.roll(input_mask, -1, axis=-1),
            reduction="sum",
            chunk_size=chunk_size,
            axes=_axes.of_call(axes, head, input_tokens.shape),
            implementation=implementation,
        )
        return LossOutput(WeightedMetric(total, input_mask[:, 1:].sum(), eps=1e-8), {})

    return sft_loss
