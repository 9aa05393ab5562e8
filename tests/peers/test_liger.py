"""Every post-training loss against Liger's chunked ones, which run on a CPU when not compiled."""

import importlib
import sys

import numpy as np
import pytest
import torch

import torch_ref
from tests.peers import ours
from tests.peers.batch import assert_agree, make_batch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Liger installs on Linux alone")

CLIP = {"epsilon_low": 0.15, "epsilon_high": 0.28}
SEQUENCE = {"importance_sampling_level": "sequence"}


def liger(name, **options):
    losses = importlib.import_module("liger_kernel.chunked_loss")
    return getattr(losses, f"LigerFusedLinear{name}Loss")(compiled=False, **options)


def shifted(array):
    """Liger shifts nothing either."""
    return torch.roll(array, -1, dims=1) if array.shape[1:] > (1,) else array


def liger_grpo(batch, options, **inputs):
    inputs = {
        "old_per_token_logps": shifted(batch.old_log_probs),
        "ref_per_token_logps": shifted(batch.ref_log_probs),
    } | inputs
    tokens, mask = shifted(batch.tokens), shifted(batch.mask).long()
    loss, (*kl, clip_ratio) = liger("GRPO", **options)(
        batch.hidden, batch.table, tokens, mask, batch.advantages, batch.bias, **inputs
    )
    return loss, {"clip_ratio": clip_ratio} | ({"kl": kl[0]} if kl else {})


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("grpo", {"delta": 1.5} | CLIP, {"delta": 1.5} | CLIP),
        ("bnpo", {"bias_corrected_kl": True}, {"use_bias_correction_kl": True}),
        ("dr_grpo", {"max_completion_length": 11}, {"max_completion_length": 11}),
        ("cispo", {"max_ratio": 1.3}, {"epsilon_high": 1.3}),
        ("sapo", {}, {}),
        ("vespo", {}, {}),
        ("gspo", {}, {"loss_type": "grpo"} | SEQUENCE),
        # With a KL term, or at token level, Liger's LUSPO reads padding.
        ("luspo", {"level": "sequence", "beta": 0.0}, {"beta": 0.0} | SEQUENCE),
    ],
)
def test_policy_losses(lib, name, arguments, options):
    objective = getattr(lib.objectives, name)(**{"beta": 0.04} | arguments)
    assert_agree(
        lib,
        lambda batch: ours.policy_loss(lib, batch, objective, {}),
        lambda batch: liger_grpo(batch, {"loss_type": name} | options),
        make_batch(),
    )


@pytest.mark.parametrize(("name", "shape"), [("dapo", (8,)), ("vespo", (8, 1)), ("vespo", (8, 10))])
def test_a_sampler_ratio_a_temperature_and_a_whole_batchs_tokens(lib, name, shape):
    batch = make_batch(temperature=0.7)
    ratio = np.random.default_rng(1).uniform(0.7, 1.4, shape).astype(np.float32)
    # Liger's VESPO reads the ratio under padding, where only 1 does no harm.
    batch["ratio"] = np.where(batch["mask"], ratio, 1) if shape == batch["mask"].shape else ratio
    objective = getattr(lib.objectives, name)(beta=0.04)
    assert_agree(
        lib,
        lambda batch: ours.policy_loss(
            lib, batch, objective, {"sampler_ratio": batch.ratio}, temperature=0.7, denominator=100
        ),
        lambda batch: liger_grpo(
            batch,
            {"loss_type": name, "temperature": 0.7},
            vllm_is_ratio=shifted(batch.ratio),
            num_items_in_batch=100,
        ),
        batch,
    )


def liger_preference(batch, name, options, **inputs):
    labels = ours.labels(torch_ref, batch)
    loss, outputs = liger(name, **options)(batch.table, batch.hidden, labels, batch.bias, **inputs)
    nll, chosen, rejected = outputs[4:7]
    metrics = {"chosen_rewards": chosen.mean(), "rejected_rewards": rejected.mean()}
    return loss, metrics | ({"nll_loss": nll} if nll else {})


@pytest.mark.wide(4)
@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "sigmoid", "nll_weight": 0.4},
        {"loss_type": "hinge"},
        {"loss_type": "exo_pair", "label_smoothing": 0.1},
        {"loss_type": "nca_pair"},
        {"loss_type": "robust", "label_smoothing": 0.1},
        {"loss_type": "bco_pair"},
        {"loss_type": "sppo_hard"},
        {"loss_type": "apo_zero"},
        {"loss_type": "apo_down"},
        {"loss_type": "discopop", "discopop_tau": 0.5},
    ],
    ids=lambda options: options["loss_type"],
)
def test_dpo(lib, options):
    options = {"beta": 0.6} | options
    objective = lib.objectives.dpo(**options)
    if "nll_weight" in options:
        options.update(alpha=options.pop("nll_weight"), compute_nll_loss=True)
    assert_agree(
        lib,
        lambda batch: ours.preference_loss(lib, batch, objective, reference=True),
        lambda batch: liger_preference(
            batch, "DPO", options, ref_input=batch.ref_hidden, ref_weight=batch.ref_table
        ),
        make_batch(),
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ORPO", {}),
        ("CPO", {"label_smoothing": 0.1}),
        ("SimPO", {"beta": 2.0, "gamma": 0.8, "label_smoothing": 0.1}),
    ],
)
def test_losses_with_no_reference(lib, name, options):
    # Liger's SimPO has a likelihood term by default, and ours has none.
    extra = {"nll_weight": 1.0} if name == "SimPO" else {}
    objective = getattr(lib.objectives, name.lower())(**options, **extra)
    assert_agree(
        lib,
        lambda batch: ours.preference_loss(lib, batch, objective),
        lambda batch: liger_preference(batch, name, options),
        make_batch(),
    )


def test_kto(lib):
    def theirs(batch):
        loss, outputs = liger("KTO", beta=0.6, use_ref_model=True)(
            batch.hidden,
            batch.table,
            ours.labels(torch_ref, batch),
            batch.bias,
            preference_labels=batch.desirable,
            ref_input=batch.ref_hidden,
            ref_weight=batch.ref_table,
            kl=torch.tensor(0.7),
        )
        return loss, {
            "chosen_rewards": outputs[4] / batch.desirable.sum(),
            "rejected_rewards": outputs[5] / (~batch.desirable).sum(),
        }

    assert_agree(
        lib, lambda batch: ours.kto_loss(lib, batch, beta=0.6, kl=0.7), theirs, make_batch()
    )


@pytest.mark.wide(2)
@pytest.mark.parametrize(
    ("name", "beta"), [("JSD", 0.0), ("JSD", 0.3), ("JSD", 1.0), ("CosineSimilarity", 0.3)]
)
def test_distillation(lib, name, beta):
    # Liger's cosine loss takes `beta` as one more factor on the soft term.
    factor = 1.0 if name == "JSD" else beta
    options = {"temperature": 1.7, "hard_weight": 0.2, "soft_weight": 0.9 * factor}
    objectives = lib.objectives
    objective = objectives.jsd(beta, **options) if name == "JSD" else objectives.cosine(**options)

    def theirs(batch):
        weights = {"weight_hard_loss": 0.2, "weight_soft_loss": 0.9}
        loss, soft, hard = liger(
            name, beta=beta, temperature=1.7, return_soft_hard_loss=True, **weights
        )(
            batch.hidden.flatten(0, 1),
            batch.table,
            batch.teacher_hidden.flatten(0, 1),
            batch.teacher_table,
            ours.labels(torch_ref, batch).flatten(),
            batch.bias,
            batch.teacher_bias,
        )
        return loss, {"soft_loss": soft / factor, "hard_loss": hard}

    assert_agree(
        lib, lambda batch: ours.distillation_loss(lib, batch, objective), theirs, make_batch()
    )
