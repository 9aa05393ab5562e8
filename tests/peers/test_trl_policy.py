"""Policy losses against `GRPOTrainer._compute_loss`, from the hidden states on."""

import numpy as np
import pytest
import torch
import trl

from tests.parity import assert_close
from tests.peers import ours
from tests.peers.batch import PROMPT, assert_agree, make_batch
from tests.peers.trl_stand_ins import Model, logged, make_config, make_trainer

LENGTHS = (7, 4, 6, 0, 5, 7, 1, 6)  # An empty row stays in the divisor.
CLIP = {"epsilon_low": 0.15, "epsilon_high": 0.28}
TRL_CLIP = {"epsilon": 0.15, "epsilon_high": 0.28}
SEQUENCE = {"importance_sampling_level": "sequence"}
VESPO = {"k_pos": 1.5, "lambda_pos": 2.0, "k_neg": 2.5, "lambda_neg": 1.0}


def trl_loss(batch, options, fields, num_items_in_batch=None):
    config = make_config(trl.GRPOConfig, **options)
    model = Model(batch.hidden, batch.table, batch.bias, config.temperature)
    trainer = make_trainer(
        trl.GRPOTrainer,
        config,
        model,
        epsilon_low=config.epsilon,
        epsilon_high=config.epsilon_high or config.epsilon,
        current_gradient_accumulation_steps=1,
        _entropy_bonus_enabled=config.entropy_coef != 0,
    )
    inputs = {
        "completion_ids": batch.tokens,
        "completion_mask": batch.mask.long(),
        "advantages": batch.advantages,
        "old_per_token_logps": batch.old_log_probs,
        "ref_per_token_logps": batch.ref_log_probs,
    } | fields
    inputs = {
        name: array[:, PROMPT:] if array.ndim == 2 else array
        for name, array in inputs.items()
        if array is not None
    }
    inputs["prompt_ids"] = batch.tokens[:, :PROMPT]
    inputs["prompt_mask"] = batch.attention_mask[:, :PROMPT].long()
    inputs["num_items_in_batch"] = torch.tensor(num_items_in_batch or batch.mask.sum().item())
    loss = trainer._compute_loss(model, inputs)

    log = logged(trainer)
    if "clip_ratio/region_mean" in log and "old_per_token_logps" in inputs:
        assert log["clip_ratio/low_mean"] > 0
        assert log["clip_ratio/high_mean"] > 0
    if config.use_vllm:
        assert 0 < log["sampling/frac_modified_importance_sampling_ratio"] < 1
    names = {"kl": "kl", "entropy": "entropy"}
    # At sequence level TRL counts clipped sequences, where we count their tokens.
    if config.importance_sampling_level == "token":
        names |= {"clip_ratio/region_mean": "clip_ratio", "cispo_clip_ratio": "clip_ratio"}
    return loss, {name: log[theirs] for theirs, name in names.items() if theirs in log}


def check(lib, objective, options, fields=None, trl_fields=None, *, denominator=None, fused=False):
    """`fields` and `trl_fields` map the batch to what each side takes beyond the usual."""
    temperature = options.get("temperature", 1.0)
    batch = make_batch(temperature, LENGTHS)
    batch["sampler_log_probs"][[0, 5], PROMPT + 1] = np.nan  # Tokens that vLLM could not score.
    assert_agree(
        lib,
        lambda batch: ours.policy_loss(
            lib,
            batch,
            objective,
            fields(batch) if fields else {},
            fused=fused,
            temperature=temperature,
            denominator=denominator,
        ),
        lambda batch: trl_loss(
            batch, options, trl_fields(batch) if trl_fields else {}, denominator
        ),
        batch,
    )


@pytest.mark.parametrize("name", ["grpo", "bnpo", "dapo", "luspo", "sapo", "vespo"])
def test_defaults(lib, name):
    check(lib, getattr(lib.objectives, name)(), {"loss_type": name})


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("dr_grpo", {"max_completion_length": 11} | CLIP, {"max_completion_length": 11} | TRL_CLIP),
        ("cispo", {"max_ratio": 1.3}, {"epsilon_high": 1.3}),
        ("dapo", {"delta": 1.5} | CLIP, {"delta": 1.5, "temperature": 0.7} | TRL_CLIP),
        (
            "sapo",
            {"temperature_pos": 0.8, "temperature_neg": 2.0},
            {"sapo_temperature_pos": 0.8, "sapo_temperature_neg": 2.0},
        ),
        ("vespo", VESPO, {f"vespo_{name}": value for name, value in VESPO.items()}),
        ("gspo", {"delta": 1.5}, {"loss_type": "grpo", "delta": 1.5} | SEQUENCE),
        ("luspo", {"level": "sequence"}, SEQUENCE),
        ("cispo", {"max_ratio": 1.3, "level": "sequence"}, {"epsilon_high": 1.3} | SEQUENCE),
        ("sapo", {"level": "sequence"}, SEQUENCE),
    ],
)
def test_options_with_a_kl_penalty(lib, name, arguments, options):
    objective = getattr(lib.objectives, name)(**arguments, beta=0.3, bias_corrected_kl=True)
    check(lib, objective, {"loss_type": name, "beta": 0.3} | options)


def test_an_uncorrected_kl_over_a_whole_batchs_tokens(lib):
    options = {"beta": 0.3, "use_bias_correction_kl": False, "temperature": 0.7}
    check(lib, lib.objectives.dapo(beta=0.3), options, denominator=100, fused=True)


def test_on_policy(lib):
    check(
        lib,
        lib.objectives.grpo(),
        {"loss_type": "grpo"},
        lambda batch: {"old_log_probs": None},
        lambda batch: {"old_per_token_logps": None},
    )


@pytest.mark.parametrize(("name", "level"), [("grpo", "sequence"), ("vespo", "token")])
def test_per_token_advantages_under_the_off_policy_mask(lib, name, level):
    def fields(batch):
        return {"advantages": batch.token_advantages}

    arguments = {} if name == "vespo" else {"level": level}
    objective = getattr(lib.objectives, name)(**arguments, off_policy_threshold=0.2)
    options = {"importance_sampling_level": level, "off_policy_mask_threshold": 0.2}
    check(lib, objective, {"loss_type": name} | options, fields, fields)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("luspo", {"entropy_coef": 0.2}),
        ("dapo", {"top_entropy_quantile": 0.3, "beta": 0.3}),
        ("grpo", {"top_entropy_quantile": 0.55, "entropy_coef": 0.2}),
    ],
)
def test_the_entropy_mask_and_bonus(lib, name, options):
    objective = getattr(lib.objectives, name)(**options, bias_corrected_kl="beta" in options)
    check(lib, objective, {"loss_type": name} | options, fused=name == "grpo")


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("dapo", "token_truncate"),
        ("grpo", "token_mask"),
        ("sapo", "sequence_truncate"),
        ("dapo", "sequence_mask"),
        # TRL refuses VESPO with the sequence modes.
        ("vespo", "token_truncate"),
        ("vespo", "token_mask"),
    ],
)
def test_the_sampler_correction(lib, name, mode):
    def fields(batch):
        sampler = batch.sampler_log_probs
        ratio = lib.sampler_ratio(
            batch.old_log_probs, sampler, batch.mask, mode=mode, low=0.6, high=1.5
        )
        return {"sampler_ratio": ratio, "sampler_log_probs": sampler}

    options = {
        "loss_type": name,
        "beta": 0.3,
        "off_policy_mask_threshold": 0.2,
        "use_vllm": True,
        "vllm_importance_sampling_mode": mode,
        "vllm_importance_sampling_clip_min": 0.6,
        "vllm_importance_sampling_clip_max": 1.5,
    }
    shared = {"beta": 0.3, "bias_corrected_kl": True, "off_policy_threshold": 0.2}
    check(
        lib,
        getattr(lib.objectives, name)(**shared),
        options,
        fields,
        lambda batch: {"sampling_per_token_logps": batch.sampler_log_probs},
        fused=(name, mode) == ("vespo", "token_mask"),
    )


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_group_advantages(lib, scale, tmp_path, monkeypatch):
    """TRL computes them in the midst of sampling, so this takes a whole trainer."""
    import datasets
    import tokenizers
    import transformers

    # An unscored completion, a group with no spread, and one with a single score.
    rewards = [1.0, 4.0, None, 0.5, 2.0, 2.0, 2.0, 2.0, None, None, 3.0, None, 0.0, 1.0, 0.0, -2.0]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "go": 1}, "go"))
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "vocab_size": 2}
    monkeypatch.setattr(trl.GRPOTrainer, "_send_telemetry", lambda self: None)
    trainer = trl.GRPOTrainer(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)),
        reward_funcs=lambda completions, **kwargs: rewards,
        args=make_config(
            trl.GRPOConfig,
            output_dir=tmp_path,
            scale_rewards=scale,
            num_generations=4,
            per_device_train_batch_size=len(rewards),
            max_completion_length=1,
        ),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["go"]}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="end", pad_token="end"
        ),
    )
    trainer.model.train()
    sampled = trainer._generate_and_score_completions([{"prompt": "go"} for _ in rewards])

    array = np.array(rewards, np.float32)
    array = torch.from_numpy(array) if lib.__name__ == "torch_ref" else array
    assert_close(lib.group_advantages(array, group_size=4, scale=scale), sampled["advantages"])
