"""Preference losses against TRL's DPO, KTO, CPO and ORPO trainers, from the hidden states on."""

import pytest
import torch
import trl

from tests.peers import ours
from tests.peers.batch import ROWS, assert_agree, make_batch
from tests.peers.trl_stand_ins import Model, logged, make_config, make_trainer

METRICS = {
    "rewards/chosen": "chosen_rewards",
    "rewards/rejected": "rejected_rewards",
    "rewards/margins": "margin",
    "rewards/accuracies": "accuracy",
}


def model_inputs(batch):
    return {
        "input_ids": batch.tokens,
        "attention_mask": batch.attention_mask.long(),
        "completion_mask": batch.mask.long(),
    }


def trl_dpo(batch, **options):
    config = make_config(trl.DPOConfig, **options)
    model = Model(batch.hidden, batch.table, batch.bias)
    trainer = make_trainer(
        trl.DPOTrainer,
        config,
        model,
        ref_model=Model(batch.ref_hidden, batch.ref_table),
        precompute_ref_logps=False,
        loss_types=config.loss_type,
        loss_weights=config.loss_weights or [1.0],
    )
    loss = trainer._compute_loss(model, model_inputs(batch), return_outputs=False)
    return loss, {name: logged(trainer)[theirs] for theirs, name in METRICS.items()}


def trl_without_reference(batch, trainer_class, config):
    """The CPO and ORPO trainers take each side of the pairs under its own keys."""
    model = Model(batch.hidden, batch.table, batch.bias)
    trainer = make_trainer(
        trainer_class, config, model, is_encoder_decoder=False, pad_token_id=0, padding_value=0
    )
    arrays = {
        "input_ids": batch.tokens,
        "attention_mask": batch.attention_mask.long(),
        "labels": torch.where(batch.mask, batch.tokens, -100),
    }
    inputs = {
        f"{side}_{name}": half
        for name, array in arrays.items()
        for side, half in zip(("chosen", "rejected"), array.chunk(2), strict=True)
    }
    loss, log = trainer.get_batch_loss_metrics(model, inputs)
    return loss, {name: log[theirs] for theirs, name in METRICS.items()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_type": "hinge", "beta": 0.6},
        {"loss_type": "ipo", "beta": 0.6},
        {"loss_type": "exo_pair", "beta": 0.6, "label_smoothing": 0.1},
        {"loss_type": "nca_pair", "beta": 0.6},
        {"loss_type": "robust", "beta": 0.6, "label_smoothing": 0.1},
        {"loss_type": "bco_pair", "beta": 0.6},
        {"loss_type": "sppo_hard", "beta": 0.6},
        {"loss_type": "apo_zero", "beta": 0.6},
        {"loss_type": "apo_down", "beta": 0.6},
        {"loss_type": "discopop"},
        {"loss_type": "discopop", "beta": 0.6, "discopop_tau": 0.5},
    ],
    ids=lambda options: options.get("loss_type", "sigmoid"),
)
def test_dpo(lib, options):
    objective = lib.objectives.dpo(**options)
    assert_agree(
        lib,
        lambda batch: ours.preference_loss(lib, batch, objective, reference=True),
        lambda batch: trl_dpo(batch, **options),
        make_batch(),
    )


def test_dpo_with_a_likelihood_term(lib):
    objective = lib.objectives.dpo(nll_weight=0.4)
    assert_agree(
        lib,
        lambda batch: ours.preference_loss(lib, batch, objective, reference=True, fused=True),
        lambda batch: trl_dpo(batch, loss_type=["sigmoid", "sft"], loss_weights=[1.0, 0.4]),
        make_batch(),
    )


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("cpo", {}, {}),
        (
            "cpo",
            {"beta": 0.3, "label_smoothing": 0.1, "nll_weight": 0.4},
            {"beta": 0.3, "label_smoothing": 0.1, "cpo_alpha": 0.4},
        ),
        ("simpo", {}, {"loss_type": "simpo", "cpo_alpha": 0.0}),
        (
            "simpo",
            {"beta": 2.0, "gamma": 0.8, "label_smoothing": 0.1, "nll_weight": 1.0},
            {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 0.8, "label_smoothing": 0.1},
        ),
    ],
)
def test_cpo_and_simpo(lib, name, arguments, options):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    assert_agree(
        lib,
        lambda batch: ours.preference_loss(lib, batch, getattr(lib.objectives, name)(**arguments)),
        lambda batch: trl_without_reference(batch, CPOTrainer, make_config(CPOConfig, **options)),
        make_batch(),
    )


def test_orpo_whose_likelihood_term_in_trl_covers_the_prompt_too(lib):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    def with_the_prompt(batch):
        loss, metrics = ours.preference_loss(lib, batch, lib.objectives.orpo(0.6, nll_weight=None))
        labels = lib.shift_labels(batch.tokens, where=batch.attention_mask)
        chosen = slice(ROWS // 2)
        nll = lib.linear_cross_entropy(batch.hidden[chosen], ours.head(lib, batch), labels[chosen])
        return loss + nll, metrics

    assert_agree(
        lib,
        with_the_prompt,
        lambda batch: trl_without_reference(batch, ORPOTrainer, make_config(ORPOConfig, beta=0.6)),
        make_batch(),
    )


@pytest.mark.parametrize(
    ("loss_type", "kl", "options"),
    [
        ("kto", 0.7, {"beta": 0.6, "desirable_weight": 1.3, "undesirable_weight": 0.8}),
        ("kto", -0.7, {}),
        ("apo_zero_unpaired", 0.0, {"beta": 0.6}),
    ],
)
def test_kto(lib, loss_type, kl, options):
    def theirs(batch):
        model, inputs = Model(batch.hidden, batch.table, batch.bias), model_inputs(batch)
        trainer = make_trainer(
            trl.KTOTrainer,
            make_config(trl.KTOConfig, loss_type=loss_type, **options),
            model,
            precompute_ref_logps=True,
            calculate_KL=loss_type == "kto",
        )
        inputs |= {f"KL_{name}": array for name, array in inputs.items()}
        inputs["label"] = batch.desirable
        reference = Model(batch.ref_hidden, batch.ref_table)
        labels = torch.where(batch.mask, batch.tokens, -100)
        inputs["ref_logps"] = reference(labels=labels, fused_lm_head=True).log_probs.sum(-1)
        # Chosen so that TRL's estimate from its mismatched completions comes to `kl`.
        inputs["ref_KL_logps"] = model(labels=labels, fused_lm_head=True).log_probs.sum(-1) - kl
        loss = trainer._compute_loss(model, inputs, return_outputs=False)
        log = logged(trainer)
        return loss, {name: log[key] for key, name in METRICS.items() if name != "accuracy"}

    assert_agree(
        lib, lambda batch: ours.kto_loss(lib, batch, kl=kl, **options), theirs, make_batch()
    )
