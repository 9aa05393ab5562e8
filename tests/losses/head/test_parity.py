"""Values and gradients against PyTorch in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedjax.ops.lm_head import recompute
from tests.losses.head.problems import make_head, make_logits, make_problem
from tests.parity import Api, assert_parity

# Logits are never rounded, so outputs are as good from 16-bit inputs as from float32.
EXACT = 1e-5
FULL_HEAD = {"scale": 1.7, "softcap": 6.0, "vocab_size": 500}


def case(name, dtype=np.float32, features=45, head=None, **options):
    return pytest.param(dtype, features, head or {}, options, id=name)


def problem_for(head, dtype, features):
    return make_problem(dtype, features=features, padding=531 - head.get("vocab_size", 531))


# A multiple of 8 features loads tiles through descriptors, and any other through pointers.
@pytest.mark.wide(6)
@pytest.mark.parametrize(
    ("dtype", "features", "head", "options"),
    [
        case("plain"),
        case("tied", features=72, head={"tied": True}, chunk_size=20, reduction="sum"),
        case("z_loss", head=FULL_HEAD, z_loss=0.03, chunk_size=40, denominator=17.0),
        case("smoothing", features=72, head=FULL_HEAD, label_smoothing=0.2, z_loss=0.01),
        case("none", head=FULL_HEAD, label_smoothing=0.2, z_loss=0.01, reduction="none"),
        case("bfloat16", jnp.bfloat16, features=72, chunk_size=20),
        case("bfloat16-tied", jnp.bfloat16, head={"tied": True, **FULL_HEAD}, z_loss=0.01),
        case("bfloat16-smoothing", jnp.bfloat16, features=72, label_smoothing=0.1),
        case("float16", np.float16, features=72, head={"tied": True}, chunk_size=20),
        case("float16-none", np.float16, head=FULL_HEAD, reduction="none"),
    ],
)
def test_linear_cross_entropy(api, dtype, features, head, options):
    inputs, constants = problem_for(head, dtype, features)
    # Later chunks weigh more, so float16's unit has to grow on the way.
    constants["weights"] = np.geomspace(0.02, 30, 111, dtype=np.float32).reshape(3, 37)

    def call(lib, hidden, kernel, bias, **rest):
        weights = make_head(lib, kernel, bias, **head)
        return lib.linear_cross_entropy(hidden, weights, **rest, **options)

    assert_parity(api, call, inputs, constants, output_tolerance=EXACT)


@pytest.mark.wide(4)
@pytest.mark.parametrize(
    ("dtype", "features", "head", "options"),
    [
        case("plain"),
        case("entropy", features=72, head={"tied": True}, return_entropy=True, chunk_size=20),
        case("many-chunks", chunk_size=9),
        case("capped", head=FULL_HEAD, return_entropy=True, temperature=0.7),
        case("bfloat16", jnp.bfloat16, 72, return_entropy=True, temperature=1.3, chunk_size=60),
        case("float16", np.float16, head={"tied": True, **FULL_HEAD}, return_entropy=True),
    ],
)
def test_linear_log_probs(api, dtype, features, head, options, monkeypatch):
    # Three blocks, the last overlapping the second, or two without the head's padding.
    monkeypatch.setattr(recompute, "MOST_BLOCK_COLUMNS", 256)
    recompute.head_statistics.clear_cache()

    def call(lib, hidden, kernel, bias, **rest):
        return lib.linear_log_probs(hidden, make_head(lib, kernel, bias, **head), **rest, **options)

    assert_parity(api, call, *problem_for(head, dtype, features), output_tolerance=EXACT)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("dtype", "features", "head", "options"),
    [
        case("plain", chunk_size=20),
        case("none", features=72, head={"tied": True, **FULL_HEAD}, reduction="none"),
        case("bfloat16", jnp.bfloat16, features=72, denominator=9.0),
        case("float16", np.float16, chunk_size=20, reduction="sum"),
    ],
)
def test_linear_loss_differentiates_per_token_and_closed_over_arrays(
    api, dtype, features, head, options
):
    inputs, constants = problem_for(head, dtype, features)
    rng = np.random.default_rng(2)
    vocab = head.get("vocab_size", 531)
    inputs["target"] = rng.standard_normal((3, 37, vocab), np.float32)
    inputs["prior"] = rng.standard_normal(vocab, np.float32)
    constants = {"where": constants["where"], "power": np.int32(2)}

    def call(lib, hidden, kernel, bias, target, prior, where, power):
        def loss_fn(logits, target):
            return lib.xp.log1p(((logits + prior - target) ** power).mean(-1))

        weights = make_head(lib, kernel, bias, **head)
        return lib.linear_loss(loss_fn, hidden, weights, target, where=where, **options)

    assert_parity(api, call, inputs, constants, output_tolerance=EXACT)


@pytest.mark.wide(2)
@pytest.mark.parametrize(
    ("dtype", "vocab", "options"),
    [
        (np.float32, 531, {}),
        (np.float32, 17_001, {"label_smoothing": 0.2, "z_loss": 0.01, "softcap": 5.0}),
        (jnp.bfloat16, 1024, {"reduction": "none", "softcap": 1000.0}),
        (np.float16, 7, {"reduction": "sum", "label_smoothing": 1.0}),
    ],
)
def test_cross_entropy(api, dtype, vocab, options):
    inputs, constants = make_logits(dtype, vocab=vocab, shape=(2, 9))
    constants["weights"] = np.linspace(0, 3, 18, dtype=np.float32).reshape(2, 9)

    def call(lib, **arrays):
        return lib.cross_entropy(**arrays, **options)

    assert_parity(api, call, inputs, constants, output_tolerance=EXACT)


@pytest.mark.wide(2)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_log_probs(api, dtype):
    def call(lib, **arrays):
        return lib.log_probs(**arrays, temperature=0.7, return_entropy=True)

    assert_parity(api, call, *make_logits(dtype), output_tolerance=EXACT)


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_float32_parameters_with_narrow_activations(api, dtype):
    inputs, constants = make_problem(dtype)
    inputs |= {name: inputs[name].astype(np.float32) for name in ("kernel", "bias")}

    def call(lib, hidden, kernel, bias, **rest):
        head = lib.Head(kernel, bias)
        return lib.linear_cross_entropy(hidden, head, **rest), lib.linear_log_probs(
            hidden, head, **rest
        )

    assert_parity(api, call, inputs, constants, output_tolerance=EXACT)


@pytest.mark.wide
def test_scheduled_numbers_get_gradients(api):
    inputs, constants = make_problem()
    numbers = {"scale": 0.8, "temperature": 1.2, "label_smoothing": 0.1, "z_loss": 0.02}
    inputs |= {name: np.float32(value) for name, value in numbers.items()}

    def call(lib, hidden, kernel, bias, scale, temperature, labels, where, **terms):
        head = lib.Head(kernel, bias, scale=scale)
        capped = lib.Head(kernel, bias, scale=scale, softcap=4.0)
        return (
            lib.linear_cross_entropy(hidden, capped, labels, where=where, **terms),
            lib.linear_log_probs(
                hidden, head, labels, temperature=temperature, return_entropy=True
            ),
        )

    assert_parity(api, call, inputs, constants)


def test_temperature_of_logits_gets_a_gradient(api):
    inputs, constants = make_logits()
    inputs["temperature"] = np.float32(0.9)

    def call(lib, **arrays):
        return lib.log_probs(**arrays, return_entropy=True)

    assert_parity(api, call, inputs, constants)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("dtype", "ban"),
    [(np.float32, -np.inf), (np.float32, -3e38), (jnp.bfloat16, -3e38), (jnp.bfloat16, -1e9)],
)
def test_banned_tokens_leave_entropy_and_gradients_finite(api, dtype, ban):
    inputs, constants = make_problem(dtype)
    inputs["logits"] = make_logits(dtype)[0]["logits"]
    # Whole tiles, among them all the columns that are tried for a rough maximum.
    inputs["bias"][:300] = inputs["logits"][..., :300] = ban
    constants["labels"] = np.where(constants["labels"] < 300, 400, constants["labels"])

    def call(lib, hidden, kernel, bias, logits, **rest):
        head = lib.Head(kernel, bias)
        return (
            lib.linear_cross_entropy(hidden, head, **rest),
            lib.linear_log_probs(hidden, head, return_entropy=True, **rest),
            lib.log_probs(logits, return_entropy=True, **rest),
        )

    assert_parity(api, call, inputs, constants, output_tolerance=EXACT)


@pytest.mark.wide
@pytest.mark.parametrize("tied", [False, True])
def test_a_bare_bfloat16_head(api, tied):
    """With no bias and no scale, the kernels leave out their guards against huge logits."""
    inputs, constants = make_problem(jnp.bfloat16, features=72, vocab=2000)
    del inputs["bias"]
    constants["labels"] = np.minimum(constants["labels"], 100)  # Most tiles then hold no label.

    def call(lib, hidden, kernel, **rest):
        head = make_head(lib, kernel, tied=tied)
        return (
            lib.linear_cross_entropy(hidden, head, **rest),
            lib.linear_log_probs(hidden, head, return_entropy=True, **rest),
        )

    assert_parity(api, call, inputs, constants, output_tolerance=EXACT)


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("first_columns", [-150.0, -np.inf])
def test_a_maximum_far_from_the_first_columns(api, dtype, first_columns):
    inputs, constants = make_problem(dtype, features=72)
    inputs["bias"][:] = -60
    inputs["bias"][:256] = first_columns
    constants["labels"] = np.where(constants["labels"] < 256, 400, constants["labels"])

    def call(lib, hidden, kernel, bias, **rest):
        return lib.linear_cross_entropy(hidden, lib.Head(kernel, bias), chunk_size=40, **rest)

    assert_parity(api, call, inputs, constants, output_tolerance=EXACT)


@pytest.mark.wide
def test_confident_tokens_keep_their_small_loss_and_gradient(api):
    rng = np.random.default_rng(0)
    labels = rng.integers(40, size=24).astype(np.int32)
    kernel = (np.eye(40, 300) * 24 + rng.standard_normal((40, 300)) / 4).astype(np.float32)
    inputs = {"hidden": np.eye(40, dtype=np.float32)[labels], "kernel": kernel}

    def call(lib, hidden, kernel, labels):
        return (
            lib.linear_cross_entropy(hidden, kernel, labels),
            lib.linear_log_probs(hidden, kernel, labels),
            lib.cross_entropy(hidden @ kernel, labels),
        )

    actual = assert_parity(api, call, inputs, {"labels": labels})
    assert 0 < actual["output"][0] < 1e-7


def test_float64_stays_float64():
    def call(lib, hidden, kernel, bias, labels, where):
        head = lib.Head(kernel, bias, scale=1.1, softcap=7.0)
        return (
            lib.linear_cross_entropy(hidden, head, labels, label_smoothing=0.1, z_loss=0.01),
            lib.linear_log_probs(hidden, head, labels, temperature=0.9, return_entropy=True),
            lib.linear_loss(lambda logits: (logits**2).mean(-1), hidden, head, where=where),
            lib.cross_entropy(hidden @ kernel, labels, where=where),
        )

    with jax.enable_x64(True):
        actual = assert_parity(Api(None), call, *make_problem(np.float64))
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {np.dtype(np.float64)}


@pytest.mark.wide
def test_float32_stays_float32_when_float64_is_enabled(api):
    inputs, constants = make_problem()
    constants["labels"] = constants["labels"].astype(np.int64)

    def call(lib, hidden, kernel, bias, **rest):
        head = lib.Head(kernel, bias, scale=1.1)
        return lib.linear_cross_entropy(hidden, head, **rest), lib.linear_log_probs(
            hidden, head, **rest
        )

    # Set for the process, since the interpreter's callbacks run on other threads.
    jax.config.update("jax_enable_x64", True)
    try:
        actual = assert_parity(api, call, inputs, constants)
    finally:
        jax.config.update("jax_enable_x64", False)
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {np.dtype(np.float32)}
