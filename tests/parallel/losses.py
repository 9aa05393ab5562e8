"""A call of each loss, by each of its routes through the code."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax import Head, Rollout, Teacher, TopKTeacher, objectives
from tests.losses.head.problems import picked_log_softmax

BATCH, LENGTH, FEATURES, VOCAB = 8, 16, 24, 96
# On eight devices, the last shard of the vocabulary is all padding, and the one before it partly.
REAL_VOCAB = 77

LETTERS = {
    **dict.fromkeys(("labels", "where", "noise", "segments", "log_probs", "entropy"), "bs"),
    **dict.fromkeys(("hidden", "teacher_hidden", "top_log_probs", "top_ids"), "bs."),
    **dict.fromkeys(("kernel", "teacher_kernel"), "fv"),
    **dict.fromkeys(("logits", "teacher_logits"), "bsV"),
    **dict.fromkeys(("pair_labels", "pair_reference", "pair_log_probs"), "b.s"),
    "table": "vf",
    "bias": "v",
    "rows": "b",
    "pair_hidden": "b.s.",
    "pair_sums": "b.",
    "number": "",
}


@functools.cache
def all_arrays():
    """The first two rows are padding, and so is the end of the others: whole shards of it."""
    rng, shape = np.random.default_rng(0), (BATCH, LENGTH)

    def normal(*shape, scale=1.0):
        return (rng.standard_normal(shape) * scale).astype(np.float32)

    def labels(*shape):
        ids = rng.integers(REAL_VOCAB, size=shape, dtype=np.int32)
        ids[:2], ids[..., -2:], ids[3, ..., 9:] = -100, -100, -100
        return ids

    top = np.argsort(rng.random((*shape, REAL_VOCAB)))[..., :3].astype(np.int32)
    return {
        "hidden": normal(*shape, FEATURES),
        "pair_hidden": normal(BATCH, 2, LENGTH, FEATURES),
        "kernel": normal(FEATURES, VOCAB, scale=0.4),
        "table": normal(VOCAB, FEATURES, scale=0.4),
        "bias": normal(VOCAB),
        "logits": normal(*shape, VOCAB, scale=2),
        "log_probs": normal(*shape, scale=0.3) - 5,
        "pair_log_probs": normal(BATCH, 2, LENGTH) - 5,
        "entropy": normal(*shape) + 4,
        "number": np.float32(0.7),
        "labels": labels(*shape),
        "pair_labels": labels(BATCH, 2, LENGTH),
        "where": rng.random(shape) < 0.8,
        "noise": normal(*shape),
        "rows": normal(BATCH),
        # Sequences that cross the seams between devices.
        "segments": (1 + (np.arange(LENGTH) + np.arange(BATCH)[:, None]) // 7).astype(np.int32),
        "pair_reference": normal(BATCH, 2, LENGTH) - 6,
        "pair_sums": normal(BATCH, 2) - 80,
        "teacher_hidden": normal(*shape, 8),
        "teacher_kernel": normal(8, VOCAB, scale=0.6),
        "teacher_logits": normal(*shape, VOCAB, scale=2),
        "top_log_probs": np.log(rng.dirichlet(np.ones(4), shape)[..., :3]).astype(np.float32),
        "top_ids": top,
    }


@dataclasses.dataclass(frozen=True)
class Case:
    call: object
    inputs: dict
    constants: dict
    outputs: object


CASES = {}


def case(inputs, constants, outputs=""):
    """Registers `call(api, axes, **arrays)`, which takes the arrays that these names give."""

    def register(call):
        given = (
            {name: all_arrays()[name] for name in each.split()} for each in (inputs, constants)
        )
        CASES[call.__name__] = Case(call, *given, outputs)
        return call

    return register


def padded(kernel, bias=None, **options):
    return Head(kernel, bias, vocab_size=REAL_VOCAB, **options)


@case("hidden kernel", "labels")
def cross_entropy(api, axes, hidden, kernel, labels):
    return api.linear_cross_entropy(hidden, kernel, labels, chunk_size=8, axes=axes)


@case("hidden table bias number", "labels where noise")
def smoothed(api, axes, hidden, table, bias, number, labels, where, noise):
    head = Head.tied(table, bias, scale=number, softcap=4.0, vocab_size=REAL_VOCAB, axes=axes)
    options = {"where": where, "weights": noise**2, "label_smoothing": number / 7, "z_loss": 0.01}
    return api.linear_cross_entropy(hidden, head, labels, **options)


@case("hidden table bias number", "labels", outputs="bs")
def log_probs(api, axes, hidden, table, bias, number, labels):
    head = Head.tied(table, bias, vocab_size=REAL_VOCAB)
    options = {"temperature": number, "return_entropy": True, "chunk_size": 32, "axes": axes}
    return api.linear_log_probs(hidden, head, labels, **options)


@case("hidden kernel noise", "labels", outputs="bs")
def own_loss(api, axes, hidden, kernel, noise, labels):
    def loss_fn(logits, labels, extra):
        return picked_log_softmax(logits, labels) * extra["noise"]

    options = {"where": labels >= 0, "reduction": "none", "axes": axes}
    return api.linear_loss(loss_fn, hidden, padded(kernel), labels, {"noise": noise}, **options)


@case("logits number", "labels", outputs=("", "bs"))
def from_logits(api, axes, logits, number, labels):
    options = {"temperature": number, "return_entropy": True, "axes": axes}
    loss = api.cross_entropy(logits, labels, label_smoothing=0.1, softcap=5.0, axes=axes)
    return loss, api.log_probs(logits, labels, **options)[1]


def rollout(labels, noise, advantages, **fields):
    return Rollout(labels >= 0, advantages, noise / 2 - 6, -noise - 6, **fields)


@case("hidden kernel number", "labels noise rows")
def grpo(api, axes, hidden, kernel, number, labels, noise, rows):
    objective = objectives.grpo(beta=number, entropy_coef=0.05)
    given = rollout(labels, noise, rows)
    return api.linear_policy_loss(hidden, padded(kernel), labels, given, objective, axes=axes)


@case("hidden kernel bias", "labels noise segments")
def packed_gspo(api, axes, hidden, kernel, bias, labels, noise, segments):
    objective = objectives.gspo(epsilon_low=0.9, epsilon_high=3.0, off_policy_threshold=0.2)
    given = rollout(labels, noise, jnp.sin(2.0 * segments), segment_ids=segments)
    options = {"denominator": objective.denominator(given, axes=axes), "axes": axes}
    return api.linear_policy_loss(hidden, padded(kernel, bias), labels, given, objective, **options)


@case("log_probs entropy", "labels noise rows", outputs=("", "", "bs"))
def policy_of_the_batch(api, axes, log_probs, entropy, labels, noise, rows):
    def term_fn(log_probs, rollout):
        return log_probs * (rollout.advantages - rollout.advantages.mean())

    old, mask = log_probs - noise / 9, labels >= 0
    ratio = api.sampler_ratio(old, old + noise / 20, mask, mode="sequence_truncate", axes=axes)
    advantages = api.group_advantages(rows, group_size=4, scale="batch", axes=axes)
    given = Rollout(mask, advantages, old, sampler_ratio=ratio)
    loss = functools.partial(api.policy_loss, log_probs, given, entropy=entropy, axes=axes)
    return (
        loss(objectives.vespo(top_entropy_quantile=0.6, entropy_coef=0.1)),
        loss(objectives.policy(term_fn)),
        loss(objectives.gspo(), reduction="none")[0],
    )


@case("pair_hidden table", "pair_labels pair_reference")
def dpo(api, axes, pair_hidden, table, pair_labels, pair_reference):
    objective, head = objectives.dpo(nll_weight=0.3), Head.tied(table)
    options = {"ref_log_probs": pair_reference, "axes": axes}
    return api.linear_preference_loss(pair_hidden, head, pair_labels, objective, **options)


@case("pair_log_probs log_probs", "pair_labels pair_sums labels rows", outputs=("", "b", ""))
def preferences(api, axes, pair_log_probs, log_probs, pair_labels, pair_sums, labels, rows):
    mask, simpo = pair_labels >= 0, objectives.simpo(nll_weight=0.2)
    loss = functools.partial(api.preference_loss, pair_log_probs, mask, axes=axes)
    return (
        loss(simpo, denominator=simpo.denominator(mask, axes=axes)),
        loss(objectives.dpo(), ref_log_probs=pair_sums, reduction="none"),
        api.kto_loss(log_probs, labels >= 0, rows > 0, ref_log_probs=rows - 70, axes=axes),
    )


def _distil(objective, student_vocab=REAL_VOCAB, teacher_vocab=None):
    def call(api, axes, hidden, kernel, labels, teacher_hidden, teacher_kernel):
        teacher = Teacher(teacher_hidden, Head(teacher_kernel, vocab_size=teacher_vocab))
        head = Head(kernel, vocab_size=student_vocab)
        return api.linear_distillation_loss(hidden, head, teacher, labels, objective, axes=axes)

    return call


def _squared_difference(student, teacher):
    return jnp.square(jax.nn.softmax(student) - jax.nn.softmax(teacher)).sum(axis=-1)


for name, call in {
    "jsd": _distil(objectives.jsd(hard_weight=0.3, temperature=2.0)),
    "smaller_teacher": _distil(objectives.reverse_kl(), VOCAB, 60),
    "smaller_teacher_and_labels": _distil(objectives.forward_kl(hard_weight=0.5), VOCAB, 60),
    "cosine": _distil(objectives.cosine()),
    "own_divergence": _distil(objectives.distillation(_squared_difference)),
}.items():
    call.__name__ = name
    case("hidden kernel", "labels teacher_hidden teacher_kernel")(call)


@case("hidden kernel", "labels teacher_hidden teacher_kernel", outputs=("", "bs.", "bs."))
def top_k(api, axes, hidden, kernel, labels, teacher_hidden, teacher_kernel):
    # More than a shard of the vocabulary holds.
    teacher = api.linear_top_k(teacher_hidden, padded(teacher_kernel), 13, axes=axes)
    rest = (padded(kernel), teacher, labels, objectives.jsd(hard_weight=0.2))
    return (
        api.linear_distillation_loss(hidden, *rest, axes=axes),
        teacher.log_probs,
        teacher.indices,
    )


@case("logits", "labels teacher_logits top_log_probs top_ids")
def distilled_logits(api, axes, logits, labels, teacher_logits, top_log_probs, top_ids):
    loss = functools.partial(api.distillation_loss, logits, labels=labels, axes=axes)
    return (
        loss(teacher_logits, objective=objectives.tvd(hard_weight=0.4)),
        loss(teacher_logits, objective=objectives.distillation(_squared_difference)),
        loss(TopKTeacher(top_log_probs, top_ids), objective=objectives.forward_kl()),
    )
