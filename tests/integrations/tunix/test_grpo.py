"""The GRPO loss beside Tunix's, option by option."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from flax import nnx
from tunix.rl import algo_core, common
from tunix.rl.agentic import agentic_grpo_learner, agentic_rl_learner
from tunix.rl.algorithm_config import GRPOConfig, PPOConfig
from tunix.rl.grpo.dapo_learner import DAPOConfig
from tunix.rl.grpo.drgrpo_learner import DrGRPOConfig

from fusedjax.integrations.tunix import make_grpo_loss
from tests.integrations.tunix.batches import EOS, PAD, rollouts
from tests.integrations.tunix.compare import assert_same
from tests.integrations.tunix.models import tiny

LOSS = make_grpo_loss(chunk_size=16)


def bind(loss_fn, config, temperature=0.8):
    config.temperature = temperature
    return functools.partial(loss_fn, algo_config=config, pad_id=PAD, eos_id=EOS)


def compare(config, example, model=None, temperature=0.8):
    ours, stock = (bind(fn, config, temperature) for fn in (LOSS, algo_core.grpo_loss_fn))
    output = assert_same(ours, stock, model or tiny(), {"train_example": example})
    return {name: float(_value(metric)) for name, metric in output.aux_metrics.items()}


def _value(metric):
    return metric.compute() if hasattr(metric, "compute") else metric


def test_the_default_config_with_a_softcap_before_the_temperature():
    metrics = compare(GRPOConfig(), rollouts(old_per_token_logps=None), tiny("gemma2"))
    assert metrics["entropy"] > 0


def test_dapo_with_both_clips_and_greedy_sampling():
    config = DAPOConfig(epsilon_c=1.5)
    metrics = compare(config, rollouts(ref_per_token_logps=None), tiny("llama3"), temperature=0.0)
    assert metrics["pg_clipfrac"] > 0
    assert metrics["pg_clipfrac_lower"] > 0


def test_dr_grpo_with_a_clamped_kl_and_rejected_tokens():
    band = {"sampler_rs": "token", "sampler_rs_min": 0.3, "sampler_rs_max": 3.0}
    config = DrGRPOConfig(kl_loss_mode="low_var_kl", kl_clamp_value=0.5, **band)
    assert 0 < compare(config, rollouts())["sampler_rs/rejected_fraction"] < 1


def test_packed_rows_with_sequence_ratios():
    config = GRPOConfig(
        loss_algo="gspo-token", loss_agg_mode="seq-mean-token-sum", kl_loss_mode="mse_kl"
    )
    example = rollouts(is_packed=True)
    assert example.segment_ids.max() > 1
    assert compare(config, example)["is_ratio/max"] != 1


def test_packed_rows_with_sampler_correction_inside_the_loss():
    config = GRPOConfig(sampler_is="token", sampler_is_threshold=1.2, seq_logprob_error_threshold=4)
    metrics = compare(config, rollouts(is_packed=True))
    assert 0 < metrics["sampler_is/frac_clipped_at_threshold"] < 1
    assert 0 < metrics["sampler_trainer/seq_error_masked_frac"] < 1


def test_an_agents_turns_with_the_environments_tokens_between():
    fields = vars(rollouts())
    seen = fields["completion_mask"]
    fields |= {"completion_mask": seen & (np.arange(7) != 1), "completion_attention_mask": seen}
    config = agentic_grpo_learner.GRPOConfig(loss_agg_mode="sequence-mean-token-sum-norm")
    assert compare(config, agentic_rl_learner.TrainExample(**fields))["kl"] != 0


def trace(loss_fn, config=None, **kwargs):
    graph, state = nnx.split(tiny())
    bound = bind(loss_fn, config or GRPOConfig())
    return jax.make_jaxpr(lambda state: bound(nnx.merge(graph, state), rollouts(), **kwargs))(state)


def test_the_chunks_keep_within_the_trainers_size():
    # Of 28 tokens in four rows.
    assert "f32[28,202]" in str(trace(make_grpo_loss()))
    bounded = str(trace(make_grpo_loss(), compute_logps_chunk_size=1))
    assert "f32[4,202]" in bounded
    assert "f32[28,202]" not in bounded


def test_a_named_implementation_never_falls_back():
    with pytest.raises(ImportError, match="triton is not installed"):
        trace(make_grpo_loss(implementation="triton"))


def test_configs_that_cannot_be_honoured_raise():
    with pytest.raises(ValueError, match="`score_centering` must be off"):
        trace(LOSS, GRPOConfig(score_centering=True))
    with pytest.raises(TypeError, match=r"GRPO learner.*PPOConfig"):
        trace(LOSS, PPOConfig())
    with pytest.raises(ValueError, match=r"`algo_config.temperature` must"):
        LOSS(tiny(), rollouts(), GRPOConfig(), PAD, EOS)


def later_loss(model, train_example, algo_config, pad_id, eos_id, compute_logps_chunk_size=0):
    """Stands for a later Tunix's loss, with an option that 0.1.8 lacks."""
    ids = train_example.prompt_ids, train_example.completion_ids, pad_id, eos_id
    _, entropy = common.compute_per_token_logps(
        *nnx.split(model), *ids, return_entropy=True, chunk_size=compute_logps_chunk_size
    )
    return -algo_config.entropy_bonus * (entropy * train_example.completion_mask).sum()


def test_an_option_of_a_later_tunix_is_honoured(monkeypatch):
    monkeypatch.setattr(algo_core, "grpo_loss_fn", later_loss)
    later = dataclasses.make_dataclass(
        "Later", [("entropy_bonus", float, 0.3)], bases=(GRPOConfig,)
    )
    ours, stock = (nnx.jit(bind(fn, later()))(tiny(), rollouts()) for fn in (LOSS, later_loss))
    assert float(ours) == pytest.approx(float(stock), rel=1e-5)


def test_a_later_tunix_that_bypasses_the_head_raises(monkeypatch):
    monkeypatch.setattr(algo_core, "grpo_loss_fn", lambda *args, **kwargs: 0.0)
    with pytest.raises(RuntimeError, match="never called it"):
        trace(LOSS)


def test_a_later_option_of_the_head_raises_by_name(monkeypatch):
    def later_log_probs(*args, **kwargs):
        return compute_chunked_logps(None, None, None, 1.0, 1, True, top_p=0.9)  # noqa: F821

    monkeypatch.setattr(common, "compute_per_token_logps", later_log_probs)
    with pytest.raises(RuntimeError, match="Received top_p"):
        trace(LOSS)
