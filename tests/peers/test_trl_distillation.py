"""Generalised JSD against the losses of TRL's GKD and distillation trainers."""

import pytest
import torch

import torch_ref
from tests.peers import ours
from tests.peers.batch import assert_agree, make_batch


@pytest.mark.wide
@pytest.mark.parametrize(("beta", "denominator"), [(0.0, None), (0.3, 100), (1.0, None)])
def test_from_logits(lib, beta, denominator):
    from trl.experimental.gkd import GKDTrainer

    def arguments(lib, batch):
        student = batch.hidden @ batch.table.T + batch.bias
        return student, batch.teacher_hidden @ batch.teacher_table.T, ours.labels(lib, batch)

    def theirs(batch):
        options = {"beta": beta, "temperature": 1.7, "num_items_in_batch": denominator}
        loss = GKDTrainer.generalized_jsd_loss(*arguments(torch_ref, batch), **options)
        return loss, {"soft_loss": loss}

    objective = lib.objectives.jsd(beta, temperature=1.7)
    assert_agree(
        lib,
        lambda batch: lib.distillation_loss(
            *arguments(lib, batch), objective, denominator=denominator
        ),
        theirs,
        make_batch(),
    )


def test_from_scaled_and_capped_heads(lib):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    def theirs(batch):
        loss, _, _ = _chunked_divergence_loss(
            batch.hidden,
            batch.teacher_hidden,
            batch.table,
            batch.teacher_table,
            torch.roll(batch.mask, -1, dims=1),
            beta=0.5,
            student_lm_head_bias=batch.bias,
            teacher_lm_head_bias=batch.teacher_bias,
            student_logit_scale=1.5,
            teacher_logit_scale=0.8,
            student_final_logit_softcapping=4.0,
            teacher_final_logit_softcapping=3.0,
            temperature=0.7,
        )
        return loss, {"soft_loss": loss}

    objective = lib.objectives.jsd(temperature=0.7)
    student, teacher = {"scale": 1.5, "softcap": 4.0}, {"scale": 0.8, "softcap": 3.0}
    assert_agree(
        lib,
        lambda batch: ours.distillation_loss(lib, batch, objective, student, teacher),
        theirs,
        make_batch(),
    )
