"""Our side of each comparison, for `fusedjax` or `torch_ref` as `lib`.

A formula serves both routes from the hidden states. The `fused` one takes seconds to compile for
each objective, so most tests go through `linear_log_probs`, which is compiled once.
"""

from tests.peers.batch import pairs


def head(lib, batch, **options):
    return lib.Head.tied(batch.table, batch.bias, **options)


def labels(lib, batch):
    return lib.shift_labels(batch.tokens, where=batch.mask)


def log_probs(lib, batch, **options):
    return lib.linear_log_probs(batch.hidden, head(lib, batch), labels(lib, batch), **options)


def ref_log_probs(lib, batch):
    ref_head = lib.Head.tied(batch.ref_table)
    return lib.linear_log_probs(batch.ref_hidden, ref_head, labels(lib, batch))


def policy_loss(lib, batch, objective, fields, *, fused=False, temperature=1.0, denominator=None):
    """`fields` add to the usual ones, or replace them."""
    fields = {
        "advantages": batch.advantages,
        "old_log_probs": batch.old_log_probs,
        "ref_log_probs": batch.ref_log_probs,
    } | fields
    rollout = lib.Rollout(batch.mask, **fields).shift()
    options = {"temperature": temperature, "return_entropy": True}
    if fused:
        inputs = batch.hidden, head(lib, batch), labels(lib, batch)
        return lib.linear_policy_loss(
            *inputs, rollout, objective, denominator=denominator, **options
        )
    values, entropy = log_probs(lib, batch, **options)
    return lib.policy_loss(values, rollout, objective, entropy=entropy, denominator=denominator)


def preference_loss(lib, batch, objective, *, reference=False, fused=False):
    options = {"ref_log_probs": pairs(ref_log_probs(lib, batch))} if reference else {}
    targets = pairs(labels(lib, batch))
    if fused:
        inputs = pairs(batch.hidden), head(lib, batch), targets
        return lib.linear_preference_loss(*inputs, objective, **options)
    return lib.preference_loss(pairs(log_probs(lib, batch)), targets >= 0, objective, **options)


def kto_loss(lib, batch, **options):
    mask, reference = labels(lib, batch) >= 0, ref_log_probs(lib, batch)
    return lib.kto_loss(
        log_probs(lib, batch), mask, batch.desirable, ref_log_probs=reference, **options
    )


def distillation_loss(lib, batch, objective, student=None, teacher=None, **options):
    """`student` and `teacher` hold the options of their heads."""
    teacher_head = lib.Head.tied(batch.teacher_table, batch.teacher_bias, **teacher or {})
    return lib.linear_distillation_loss(
        batch.hidden,
        head(lib, batch, **student or {}),
        lib.Teacher(batch.teacher_hidden, teacher_head),
        labels(lib, batch),
        objective,
        **options,
    )
