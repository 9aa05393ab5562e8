"""Tunix's GRPO learner samples, scores and updates alike with either loss."""

import jax
import numpy as np
import optax
import pytest
import tunix
from tunix.rl.function_registry import register_policy_loss_fn
from tunix.tests.test_common import MockVocab

from fusedjax.integrations.tunix import make_grpo_loss
from tests.integrations.tunix.compare import change, gap, parameters
from tests.integrations.tunix.models import VOCAB, tiny

WORDS = ["<pad>", "<s>", "</s>", *map(str, range(3, VOCAB))]
PROMPTS = [["3 4 5", "6", "7 8", "9 10 11"], ["12", "13 14", "15 16 17", "18"]]


def reward(prompts, completions, **_):
    return [len(text) / 10 for text in completions]


def learn(policy_loss_fn, mesh, algorithm, training, sampling):
    """Returns how two steps change the parameters, and the metrics that the learner logs."""
    actor = tiny()
    before = parameters(actor)
    engine = tunix.RLEngine(
        actor=actor,
        reference=tiny(seed=1),
        tokenizer=MockVocab({word: index for index, word in enumerate(WORDS)}),
        cluster_config=tunix.ClusterConfig(
            role_to_mesh=dict.fromkeys(
                (tunix.Role.ACTOR, tunix.Role.REFERENCE, tunix.Role.ROLLOUT), mesh
            ),
            training_config=tunix.RLTrainingConfig(
                actor_optimizer=optax.sgd(0.5), eval_every_n_steps=9, max_steps=2, **training
            ),
            rollout_config=tunix.RolloutConfig(
                max_prompt_length=4,
                max_tokens_to_generate=6,
                kv_cache_size=16,
                # With many ways to end, the completions' lengths differ.
                eos_tokens=list(range(2, 40)),
                **sampling,
            ),
        ),
    )
    config = tunix.GRPOConfig(policy_loss_fn=policy_loss_fn, **algorithm)
    tunix.GRPOLearner(engine, config, reward).train([{"prompts": np.array(p)} for p in PROMPTS])
    trainer = engine.actor_trainer
    assert trainer.train_steps == 2
    history = trainer.metrics_logger.get_metric_history
    logged = {name: history("actor", name, "train") for name in ("loss", "kl", "entropy")}
    logged["sampler_is/weight_min"] = history("sampler_is", "weight_min", "train")
    return change(trainer.model, before), logged, trainer.iter_steps


@pytest.mark.parametrize("is_packed", [False, True], ids=["default", "packed on a mesh"])
def test_the_learner_takes_the_stock_steps(is_packed):
    examples, fused = [], make_grpo_loss()

    @register_policy_loss_fn(name := f"fusedjax {is_packed}")
    def watched(model, train_example, **kwargs):
        examples.append(train_example)
        return fused(model, train_example, **kwargs)

    shape, options = (1, 1), ({}, {}, {})
    if is_packed:
        shape, options = (
            (2, 2),
            (
                {"sampler_is": "token"},
                {"max_seq_tokens_per_device": 10, "mini_batch_size": 2},
                {"return_logprobs": True},
            ),
        )
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    mesh = jax.sharding.Mesh(devices, ("fsdp", "tp"))
    steps, logged, calls = learn(name, mesh, *options)
    stock_steps, stock_logged, _ = learn("grpo", mesh, *options)
    assert gap(steps, stock_steps) < 1e-5
    for metric, expected in stock_logged.items():
        assert gap(logged[metric], expected) < 1e-5, metric
    assert (examples[0].segment_ids is not None) == is_packed
    assert (logged["sampler_is/weight_min"].min() < 0.99) == is_packed
    assert (calls > 2) == is_packed
