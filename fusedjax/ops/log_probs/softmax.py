"""The few numbers that describe a row's softmax, and the logits' gradient in terms of them.

The label's column is kept out of every sum and handled alone. Otherwise `1 - p[label]` would
cancel for a confident token, and its loss and gradient would be rounding noise.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from fusedjax._base import tokens
from fusedjax._base.derivatives import instantiate
from fusedjax.ops.log_probs.transform import Transform
from fusedjax.ops.log_probs.vocabulary import Vocabulary

# Its exponential is 0 even in float64. Clamping to it keeps `0 * -inf` out of the entropy.
LOG_FLOOR = -1000.0


class OptionalStatistics(NamedTuple):
    """Which of the optional statistics to compute."""

    entropy: bool = False
    mean_logit: bool = False
    stops_entropy: bool = False  # The entropy is only reported, so it adds nothing to a gradient.

    def gradient_is_exponentials(self, dtype: DTypeLike) -> bool:
        """Whether the exponentials can stand for the gradient, so that no pass rereads the logits.

        It must be `exp(logits)` times a number for each row, but at the label.
        """
        is_plain = not self.mean_logit and (self.stops_entropy or not self.entropy)
        return is_plain and dtype != jnp.float16


class Statistics(NamedTuple):
    """What a loss formula may use, each `[rows]`. Also holds their cotangents."""

    log_prob: jax.Array
    logsumexp: jax.Array
    entropy: jax.Array | None
    mean_logit: jax.Array | None


class Partials(NamedTuple):
    """Reductions over tiles of the vocabulary, each `[tiles, rows]`.

    With `shifted = logits - shift` over a tile's columns other than the label's:
    """

    maximum: jax.Array  # max(logits)
    shift: jax.Array  # Finite. It may be `[1, rows]`.
    total: jax.Array  # sum(exp(shifted))
    moment: jax.Array | None  # sum(exp(shifted) * shifted)
    logit_sum: jax.Array | None  # sum(logits), the label's included


class Coefficients(NamedTuple):
    """The gradient of the scaled scores, as five numbers a row.

    With `shifted = logits - maximum`, a column's gradient is
    `(exp(shifted) * (linear + entropic * shifted) + constant) * flattening`,
    and that of the label's column is `label`.
    """

    maximum: jax.Array
    label: jax.Array
    linear: jax.Array
    entropic: jax.Array | None
    constant: jax.Array | None

    def times(self, factor: jax.Array | None) -> Self:
        if factor is None:
            return self
        return jax.tree.map(lambda term: term * factor, self)._replace(maximum=self.maximum)

    def only(self, counted: jax.Array) -> Self:
        """Zeroes the gradient of rows that do not count. Their maximum stays, against overflow."""
        return tokens.keep(counted, self)._replace(maximum=self.maximum)

    def bound(self) -> jax.Array:
        """Returns, for each row, a size that no entry of the gradient exceeds."""
        return sum((jnp.abs(term) for term in self[2:] if term is not None), jnp.abs(self.label))

    def gradient(self, logits: jax.Array, labels: jax.Array, transform: Transform) -> jax.Array:
        """Writes the gradient out with XLA, `[rows, columns]`. `labels` are among these columns."""
        shifted = logits - self.maximum[:, None]
        factor = self.linear[:, None]
        if self.entropic is not None:
            factor = factor + self.entropic[:, None] * jnp.maximum(shifted, LOG_FLOOR)
        gradient = jnp.exp(shifted) * factor
        if self.constant is not None:
            gradient += self.constant[:, None]
        gradient *= transform.flattening(logits)
        return jnp.where(_is_label(logits, labels), self.label[:, None], gradient)


class Softmax(NamedTuple):
    """All that a backward pass keeps of a row of logits, each `[rows]`."""

    label_logit: jax.Array
    maximum: jax.Array
    log_total: jax.Array  # logsumexp less the maximum, apart so that large logits lose no digits
    entropy: jax.Array | None
    mean_logit: jax.Array | None

    @classmethod
    def of_logits(
        cls, logits: jax.Array, labels: jax.Array, needs: OptionalStatistics, vocab: Vocabulary
    ) -> Self:
        """Reduces whole rows with XLA."""
        columns = vocab.columns(labels)
        label_logit = jnp.take_along_axis(logits, columns[:, None], axis=1, mode="clip")[:, 0]
        real = vocab.fill_padding(logits, -jnp.inf)
        maximum = real.max(axis=1)
        shift = jnp.where(maximum == -jnp.inf, 0, maximum)
        shifted = jnp.where(_is_label(logits, columns), -jnp.inf, real - shift[:, None])
        terms = jnp.exp(shifted)
        partials = Partials(
            maximum,
            shift,
            terms.sum(axis=1),
            (terms * jnp.maximum(shifted, LOG_FLOOR)).sum(axis=1) if needs.entropy else None,
            vocab.fill_padding(logits, 0).sum(axis=1) if needs.mean_logit else None,
        )
        one_tile = jax.tree.map(lambda values: values[None], partials)
        return cls.of_partials(one_tile, label_logit, labels, vocab)

    @classmethod
    def of_partials(
        cls, partials: Partials, label_logit: jax.Array, labels: jax.Array, vocab: Vocabulary
    ) -> Self:
        """Joins the tiles and the label's column, of all shards. A label past them gives NaN.

        `label_logit` is arbitrary where this shard lacks the label.
        """
        maximum = row_maximum(partials.maximum, label_logit, labels, vocab)
        # A tile of nothing but banned logits has an arbitrary shift, which could overflow.
        offset = jnp.where(partials.maximum == -jnp.inf, 0, partials.shift - maximum[None])
        offset = jnp.maximum(offset, LOG_FLOOR)
        rescale = jnp.exp(offset)
        moments = None if partials.moment is None else partials.moment + partials.total * offset
        label_logit, others, moment, logit_sum = vocab.sum(
            (
                tokens.keep(vocab.owns(labels), label_logit),
                (rescale * partials.total).sum(axis=0),
                None if moments is None else (rescale * moments).sum(axis=0),
                None if partials.logit_sum is None else partials.logit_sum.sum(axis=0),
            )
        )
        label_logit = jnp.where(labels < vocab.size, label_logit, jnp.nan)
        label_shifted = label_logit - maximum
        log_total = jnp.log1p(jnp.expm1(label_shifted) + others)
        entropy = None
        if moment is not None:
            moment += jnp.exp(label_shifted) * jnp.maximum(label_shifted, LOG_FLOOR)
            entropy = log_total - moment * jnp.exp(-log_total)
        mean_logit = None if logit_sum is None else logit_sum / vocab.size
        return cls(label_logit, maximum, log_total, entropy, mean_logit)

    def statistics(self) -> Statistics:
        """Returns the differentiable outputs."""
        log_prob = (self.label_logit - self.maximum) - self.log_total
        return Statistics(log_prob, self.maximum + self.log_total, self.entropy, self.mean_logit)

    def coefficients(
        self, cotangents: Statistics, transform: Transform, vocab_size: int
    ) -> Coefficients:
        """Pulls the statistics' cotangents back to the scaled scores."""
        log_prob = self.statistics().log_prob
        label_prob = jnp.exp(log_prob)
        linear = cotangents.logsumexp - cotangents.log_prob
        label = cotangents.logsumexp * label_prob - cotangents.log_prob * jnp.expm1(log_prob)
        inverse_total = jnp.exp(-self.log_total)
        entropic = constant = None
        if cotangents.entropy is not None and self.entropy is not None:
            # d entropy / d logit = -p * (log p + entropy)
            linear -= cotangents.entropy * (self.entropy - self.log_total)
            entropic = -cotangents.entropy * inverse_total
            surprise = jnp.maximum(log_prob, LOG_FLOOR) + self.entropy
            label -= cotangents.entropy * label_prob * surprise
        if cotangents.mean_logit is not None:
            constant = cotangents.mean_logit / vocab_size
            label += constant
        label *= transform.flattening(self.label_logit)
        terms = Coefficients(self.maximum, label, linear * inverse_total, entropic, constant)
        return terms.times(transform.cap)


class Normalizer(NamedTuple):
    """The logsumexp of rows with no label, in two parts so that large logits lose no digits."""

    maximum: jax.Array
    log_total: jax.Array

    @classmethod
    def of_logits(cls, logits: jax.Array, vocab: Vocabulary) -> Self:
        """Reduces whole rows with XLA."""
        maximum = vocab.max(logits.max(axis=1))
        return cls(maximum, jnp.log(vocab.sum(jnp.exp(logits - maximum[:, None]).sum(axis=1))))

    @classmethod
    def of_partials(cls, partials: Partials, kept_out: jax.Array | float = -jnp.inf) -> Self:
        """Joins this shard's tiles, and the logit that was kept out of them, if any."""
        logit = jnp.zeros_like(partials.total[0]) + kept_out
        softmax = Softmax.of_partials(partials, logit, jnp.zeros_like(logit, int), Vocabulary.of(1))
        return cls(softmax.maximum, softmax.log_total)

    def joined(self, vocab: Vocabulary) -> Self:
        """Turns this shard's into that of the whole vocabulary."""
        if not vocab.axes:
            return self
        maximum = vocab.max(self.maximum)
        # A shard of nothing but banned logits has no total.
        log_total = jnp.where(self.maximum == -jnp.inf, 0, self.log_total)
        total = vocab.sum(jnp.exp((self.maximum - maximum) + log_total))
        return type(self)(maximum, jnp.log(total))

    def log_softmax(self, logits: jax.Array) -> jax.Array:
        return (logits - self.maximum[:, None]) - self.log_total[:, None]


def row_maximum(
    tile_maxima: jax.Array, label_logit: jax.Array, labels: jax.Array, vocab: Vocabulary
) -> jax.Array:
    """Returns each row's largest logit, given tiles that leave the label's out."""
    at_label = jnp.where(vocab.owns(labels), label_logit, -jnp.inf)
    return vocab.max(jnp.maximum(tile_maxima.max(axis=0), at_label))


def _is_label(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.arange(logits.shape[1], dtype=labels.dtype)[None] == labels[:, None]


def statistics_cotangents(cotangents: Statistics) -> Statistics:
    """Drops the optional statistics that nothing differentiated, such as a logged entropy."""
    optional = (None if isinstance(each, SymbolicZero) else each for each in cotangents[2:])
    return Statistics(instantiate(cotangents[0]), instantiate(cotangents[1]), *optional)
