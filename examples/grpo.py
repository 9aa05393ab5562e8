"""Samples a group of answers to each prompt, and learns from those that earn the most reward."""

import dataclasses
import inspect
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import fusedjax
from common import batches, options, rows, training
from common.chat import Chat
from common.run import Run
from fusedjax import Rollout, models, objectives


class Prompt(NamedTuple):
    tokens: np.ndarray
    row: rows.Row


class Sampled(NamedTuple):
    """A row for each answer, with a prompt's group side by side."""

    tokens: np.ndarray
    is_real: np.ndarray
    is_answer: np.ndarray
    log_probs: np.ndarray


def load_reward(name: str) -> Callable[..., Any]:
    file, _, function = name.rpartition(":")
    sys.path.append(str(Path(file).parent))  # It may import the files beside it.
    try:
        return runpy.run_path(file)[function]
    except (OSError, ImportError, KeyError) as error:
        raise options.Mistake(
            f"--reward must be FILE.py:FUNCTION. {name} gave {error!r}."
        ) from error


def sample(args: Any, model: Any, prompts: list[Prompt], width: int, key: jax.Array) -> Sampled:
    """Every call pads its prompts to one `width`, so that it compiles once."""
    tokens = np.stack([np.pad(x.tokens, (0, width - len(x.tokens))) for x in prompts])
    is_prompt = np.arange(width) < np.array([[len(each.tokens)] for each in prompts])
    how = {"max_new_tokens": args.max_new_tokens, "group_size": args.group_size}
    results = models.generate(model, tokens, key, segment_ids=is_prompt, **how)
    tokens, is_answer, log_probs = jax.device_get(results)
    is_prompt = np.pad(is_prompt.repeat(args.group_size, 0), ((0, 0), (0, args.max_new_tokens)))
    return Sampled(tokens, is_prompt | is_answer, is_answer, log_probs)


def score(reward: Any, tokenizer: Any, prompts: list[Prompt], sampled: Sampled) -> np.ndarray:
    """Calls the reward as TRL does: with a list for each column, and an entry for each answer."""
    answers = zip(sampled.tokens, sampled.is_answer, strict=True)
    ids = [tokens[own].tolist() for tokens, own in answers]
    texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
    repeated = [each.row for each in prompts for _ in range(len(texts) // len(prompts))]
    columns = {name: [each[name] for each in repeated] for name in repeated[0]}
    given = columns.pop("prompt")
    completions = [
        text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
        for prompt, text in zip(given, texts, strict=True)
    ]
    columns |= {"prompts": given, "completions": completions, "completion_ids": ids}
    try:
        inspect.signature(reward).bind(**columns)
    except TypeError as error:
        raise options.Mistake(f"The reward must take {[*columns]}: {error}.") from error
    # `None` becomes NaN, which leaves that answer out of its group.
    rewards = np.array(reward(**columns), np.float32)
    if rewards.shape != (len(texts),) or np.isinf(rewards).any():
        raise options.Mistake(
            f"The reward must give {len(texts)} finite numbers. It gave {rewards}."
        )
    return rewards


def train(args: Any) -> None:
    chat, reward = Chat(args.model, args.length, args.today), load_reward(args.reward)
    data, held_out = rows.load(args, lambda x: Prompt(chat.prompt(x, args.max_new_tokens), x))
    width = max(len(each.tokens) for each in data + held_out)
    names = {name for each in data + held_out for name in each.row}
    for each in data + held_out:  # The reward gets every column, even in a batch that lacks it.
        each.row.update(dict.fromkeys(names - each.row.keys()))
    steps = batches.count_steps(args, data)
    model, optimizer = training.model_and_optimizer(args, steps)
    reference = training.load_reference(args) if args.beta else None
    objective = objectives.grpo(beta=args.beta)
    run = Run(args, steps, model, optimizer)
    training_key, held_out_key = jax.random.split(jax.random.key(args.seed))

    def loss_fn(model: Any, batch: Any, reference: Any, count: Any) -> tuple[jax.Array, Any]:
        """Returns a micro-batch's share of the mean over `count` answers."""
        packing, rollout = batch
        labels = fusedjax.shift_labels(packing.unpack(packing.tokens), where=rollout.mask)
        hidden, rollout = model(packing), rollout.shift()
        # The sampler rounds differently, so each token is weighed by how likely we find it.
        own = fusedjax.linear_log_probs(*jax.lax.stop_gradient((hidden, model.head)), labels)
        gap = own, rollout.sampler_log_probs, rollout.mask
        given = {"sampler_ratio": fusedjax.sampler_ratio(*gap, mode="token_truncate")}
        if args.beta:
            start = reference or models.without_adapters(model)
            given["ref_log_probs"] = fusedjax.linear_log_probs(start(packing), start.head, labels)
        rollout = dataclasses.replace(rollout, **given)
        loss, means = fusedjax.linear_policy_loss(
            hidden, model.head, labels, rollout, objective, denominator=count
        )
        return loss, {"kl": means["kl"] / args.accumulate} if args.beta else {}

    def evaluate() -> None:
        if held_out and run.evaluates():
            sampled = sample(args, model, held_out, width, held_out_key)
            rewards = score(reward, chat.tokenizer, held_out, sampled)
            run.log_held_out({"reward": float(np.nanmean(rewards))})

    evaluate()
    for step in run.steps():
        prompts = batches.of_step(args, data, step)
        sampled = sample(args, model, prompts, width, jax.random.fold_in(training_key, step))
        rewards = score(reward, chat.tokenizer, prompts, sampled)
        advantages = np.asarray(fusedjax.group_advantages(rewards, group_size=args.group_size))
        parts = []
        for at in np.split(np.arange(len(rewards)), args.accumulate):
            packing = batches.packed(sampled.tokens[at], sampled.is_real[at], args.length)
            drawn = {"sampler_log_probs": sampled.log_probs[at]}
            parts.append((packing, Rollout(sampled.is_answer[at], advantages[at], **drawn)))
        count = float(len(rewards))
        metrics = training.train_step(loss_fn, model, optimizer, parts, reference, count)
        metrics |= {"reward": np.nanmean(rewards), "answer_length": sampled.is_answer.sum() / count}
        run.log(metrics, tokens=sampled.is_answer.sum())
        evaluate()
    run.finish(chat.tokenizer)


if __name__ == "__main__":
    flags = options.parser(__doc__, "prompts", learning_rate=1e-6)
    add, at_least = flags.add_argument, options.at_least
    add("--reward", required=True, help="FILE.py:FUNCTION, as TRL's GRPOTrainer takes one")
    add("--group-size", type=at_least(2), default=8, help="the answers to each prompt")
    add("--max-new-tokens", type=at_least(1), default=256, help="the most tokens of an answer")
    add("--beta", type=at_least(0, float), default=0.0, help="the weight of the KL from the start")
    options.launch(flags, train)
