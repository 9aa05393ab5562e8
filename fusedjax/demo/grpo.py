"""GRPO: sample groups of completions, score them, and learn from the better ones. Copy this."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import fusedjax
from fusedjax import Packing, Rollout, models, objectives

GROUP_SIZE = 8
MAX_NEW_TOKENS = 5
TEMPERATURE = 1.0
MINI_BATCHES = 2  # Only the first is on-policy, so the others may be clipped.
OBJECTIVE = objectives.grpo(epsilon_low=0.2, epsilon_high=0.2, beta=0.05)

Batch = tuple[Packing, jax.Array, Rollout]  # Tokens, labels, and what lines up with the labels.
Metrics = dict[str, Any]
LossFn = Callable[[Any, Any, Batch], tuple[jax.Array, Metrics]]
RewardFn = Callable[[list[int], list[int]], float]


def log_probs_of(model: Any, packing: Packing, labels: jax.Array) -> jax.Array:
    """Returns each label's log-probability, computed as the loss computes it."""
    return fusedjax.linear_log_probs(model(packing), model.head, labels, temperature=TEMPERATURE)


def fused_loss(model: Any, reference: Any, batch: Batch) -> tuple[jax.Array, Metrics]:
    """Returns the loss and its metrics, without ever holding either model's logits."""
    packing, labels, rollout = batch
    rollout = dataclasses.replace(rollout, ref_log_probs=log_probs_of(reference, packing, labels))
    return fusedjax.linear_policy_loss(
        model(packing), model.head, labels, rollout, OBJECTIVE, temperature=TEMPERATURE
    )


@jax.jit
def as_batch(model: Any, packing: Packing, sampled: Rollout) -> Batch:
    """Lines a rollout up with the labels, and adds the policy's own log-probabilities."""
    tokens = packing.unpack(packing.tokens)
    labels, rollout = fusedjax.shift_labels(tokens, where=sampled.mask), sampled.shift()
    # The sampler rounds differently. As `old_log_probs`, its numbers would look like a change in
    # the policy, and be clipped. So they only weigh each token, by the gap between the two.
    old = log_probs_of(model, packing, labels)
    assert rollout.sampler_log_probs is not None
    ratio = fusedjax.sampler_ratio(
        old, rollout.sampler_log_probs, rollout.mask, mode="token_truncate"
    )
    return packing, labels, dataclasses.replace(rollout, old_log_probs=old, sampler_ratio=ratio)


def collect(
    model: Any, prompts: np.ndarray, prompt_mask: np.ndarray, reward_fn: RewardFn, key: jax.Array
) -> tuple[list[Batch], np.ndarray]:
    """Samples a group of completions of each prompt. Returns mini-batches, and the rewards."""
    tokens, mask, log_probs = models.generate(
        model,
        prompts,
        key,
        max_new_tokens=MAX_NEW_TOKENS,
        segment_ids=prompt_mask,
        temperature=TEMPERATURE,
        group_size=GROUP_SIZE,
    )
    prompts, prompt_mask = prompts.repeat(GROUP_SIZE, 0), prompt_mask.repeat(GROUP_SIZE, 0)
    pairs = zip(unpadded(prompts, prompt_mask), unpadded(tokens, mask), strict=True)
    rewards = np.array([reward_fn(prompt, completion) for prompt, completion in pairs], np.float32)
    advantages = fusedjax.group_advantages(rewards, group_size=GROUP_SIZE)
    is_real = np.asarray(mask) | np.pad(prompt_mask != 0, ((0, 0), (0, MAX_NEW_TOKENS)))
    sampled = tokens, is_real, Rollout(mask, advantages, sampler_log_probs=log_probs)
    batches = []
    for part in range(MINI_BATCHES):
        own, own_is_real, rollout = jax.tree.map(lambda x, at=part: x[at::MINI_BATCHES], sampled)
        batches.append(as_batch(model, pack_groups(own, own_is_real), rollout))
    return batches, rewards


def pack_groups(tokens: Any, is_real: np.ndarray) -> Packing:
    """Packs a mini-batch. A row has room for a prompt and its longest completions."""
    completions = GROUP_SIZE // MINI_BATCHES
    length = tokens.shape[1] + (completions - 1) * MAX_NEW_TOKENS
    length += -length % 8  # So that a mesh can split it
    return fusedjax.pack(
        tokens, length=length, rows=len(tokens) // completions, segment_ids=is_real
    )


def unpadded(tokens: Any, mask: Any) -> list[list[int]]:
    """Returns the tokens that `mask` marks in each row, as a tokenizer decodes them."""
    tokens, mask = np.asarray(tokens), np.asarray(mask, bool)
    return [row[kept].tolist() for row, kept in zip(tokens, mask, strict=True)]


# Donation lets the step update the weights in place, so the caller must use what it returns.
@functools.partial(jax.jit, static_argnames="loss_fn", donate_argnames=("model", "optimizer"))
def train_step(
    model: Any, optimizer: nnx.Optimizer, reference: Any, batch: Batch, loss_fn: LossFn
) -> tuple[Any, nnx.Optimizer, Metrics]:
    """Takes one step, and returns the new model and optimizer, and the metrics before it."""
    (loss, metrics), gradients = nnx.value_and_grad(loss_fn, has_aux=True)(model, reference, batch)
    optimizer.update(model, gradients)
    return model, optimizer, {"loss": loss, **metrics}


def train(
    model: Any,
    optimizer: nnx.Optimizer,
    batches: Iterable[tuple[np.ndarray, np.ndarray]],
    reward_fn: RewardFn,
    key: jax.Array,
    loss_fn: LossFn = fused_loss,
) -> Iterator[tuple[Any, Metrics]]:
    """Yields the model and metrics after each batch of prompts, padded on the right, and mask."""
    # `nnx.clone` would share the arrays, which the first step donates.
    reference = jax.tree.map(jnp.copy, model)
    for step, (prompts, prompt_mask) in enumerate(batches):
        step_key = jax.random.fold_in(key, step)
        mini_batches, rewards = collect(model, prompts, prompt_mask, reward_fn, step_key)
        for batch in mini_batches:
            model, optimizer, metrics = train_step(model, optimizer, reference, batch, loss_fn)
        yield model, {"reward": rewards.mean(), **metrics}
