"""AdamW as an Optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fusedjax._base import checks
from fusedjax._base.checks import Scalar
from fusedjax.optim import _moments, _noise, _options, _step
from fusedjax.optim._options import Schedule


class AdamWState(NamedTuple):
    """The state of `adamw`.

    Attributes:
        count: The steps taken, which also seeds the rounding.
        moments: Trees like the parameters: the two moments, or in 8 bits one that holds both.
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name for it hides the tuple's method.
    moments: tuple[Any, ...]


def adamw(
    learning_rate: Scalar | Schedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    weight_decay: Scalar | Schedule = 1e-4,
    mask: Any = None,
    moment_bits: int = 16,
) -> optax.GradientTransformation:
    """Returns an AdamW that loses no small step, on average, in bfloat16 or float16 weights.

    It rounds each new weight stochastically, and its update is the way to that value. So it must
    come last in an `optax.chain`. The update of a wider weight is not rounded.

    Args:
        learning_rate: A number, or a schedule.
        b1: The decay of the gradient's average.
        b2: The decay of the squared gradient's average.
        eps: What is added to the root of that average, before dividing by it.
        weight_decay: A number, or a schedule. It is multiplied by the learning rate.
        mask: Which parameters decay: a tree of booleans like them or like a prefix of them, or a
            function that returns one from them. `None` decays them all.
        moment_bits: 8, 16 or 32. The two moments take twice this for each weight, whatever its
            dtype.

    Returns:
        A transformation whose `update` needs `params`, and returns updates in their dtypes.

    Examples:
        The next bfloat16 below 1 is 0.996, yet a step of 0.001 counts:

        >>> weights = jnp.ones(10_000, jnp.bfloat16)
        >>> optimizer = adamw(1e-3, moment_bits=8)
        >>> updates, state = optimizer.update(weights, optimizer.init(weights), weights)
        >>> round(optax.apply_updates(weights, updates).mean(dtype=jnp.float32).item(), 3)
        0.999
    """
    rate_at = _options.scheduled("learning_rate", learning_rate)
    decay_at = _options.scheduled("weight_decay", weight_decay)
    b1, b2, eps = _options.decay("b1", b1), _options.decay("b2", b2), _options.epsilon(eps)
    # `inject_hyperparams` traces it in every update, which reads the width from the state.
    if not isinstance(moment_bits, jax.core.Tracer):
        _options.moment_bits(moment_bits)

    def init(params: Any) -> AdamWState:
        _check_floats(params)
        moments = tuple(
            jax.tree.map(lambda weight, dtype=dtype: jnp.zeros_like(weight, dtype), params)
            for dtype in _moments.DTYPES[_options.moment_bits(moment_bits)]
        )
        return AdamWState(jnp.zeros((), jnp.int32), moments)

    def update(updates: Any, state: AdamWState, params: Any = None) -> tuple[Any, AdamWState]:
        if params is None:
            raise ValueError(
                "`adamw` needs the parameters, to decay and to round them. Received `params=None`. "
                "Call `update(gradients, state, params)`."
            )
        count = optax.safe_increment(state.count)
        averages = _step.Average.at(count, b1), _step.Average.at(count, b2)
        step = _step.Step(count, rate_at(state.count), eps, *averages)
        decay = decay_at(state.count)

        structure: Any
        weights, structure = jax.tree.flatten_with_path(params)
        gradients, *moments = map(structure.flatten_up_to, (updates, *state.moments))
        leaves = zip(weights, gradients, _options.decayed(mask, params), *moments, strict=True)
        results = []
        for number, ((path, weight), gradient, decays, *stored) in enumerate(leaves):
            name = jax.tree_util.keystr(path)
            weight = checks.float_array(f"params{name}", weight)
            gradient = checks.float_array_like(f"updates{name}", gradient, f"params{name}", weight)
            seed = np.uint32(_noise.seed_of(number))
            change, new = _step.update(weight, gradient, tuple(stored), step, decay * decays, seed)
            results.append((change, *new))
        changes, *moments = (
            structure.unflatten(result[at] for result in results) for at in range(1 + len(moments))
        )
        return changes, AdamWState(count, tuple(moments))

    return optax.GradientTransformation(init, update)


def _check_floats(params: Any) -> None:
    for path, weight in jax.tree.leaves_with_path(params):
        if jnp.result_type(weight) not in checks.FLOAT_DTYPES:
            raise TypeError(
                "`params` must be float16, bfloat16, float32 or float64. Received "
                f"{checks.describe(weight)} at `params{jax.tree_util.keystr(path)}`. Leave out "
                "what is not trained, with `wrt` in NNX or with `optax.partition`."
            )
