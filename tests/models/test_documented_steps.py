"""The steps in the docs are what people copy, so they are held to the rules of a default."""

import functools
import types

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from fusedjax import linear_cross_entropy, models
from fusedjax._runtime import default_device as hardware
from fusedjax._runtime.hardware import Gpu
from tests.donation import assert_updates_in_place
from tests.models.helpers import assert_all_close, by_name, random_tokens
from tests.models.meshes import needs_eight_devices
from tests.test_docs import examples


@pytest.fixture
def run(monkeypatch):
    """Runs the one example that holds each phrase, and returns the variables so far."""
    monkeypatch.setattr(models, "save_pretrained", lambda model, folder: None)
    names = {}

    def run(*phrases, page="docs/models.md"):
        for phrase in phrases:
            [source] = [each for each in examples(page) if phrase in each]
            exec(compile(source, page, "exec"), names)
        return types.SimpleNamespace(**names)

    return run


@pytest.mark.slow
def test_the_steps_update_the_model_and_optimizer_in_place(run):
    for name, guide in (("train_step", "docs/models.md"), ("lora_step", "docs/lora.md")):
        page = run(f"def {name}", page=guide)
        step, state = getattr(page, name), (page.model, page.optimizer)
        assert step(*state, page.tokens) < page.loss
        assert_updates_in_place(step.lower(*state, page.tokens), state)


@pytest.mark.slow
@needs_eight_devices
def test_the_step_updates_in_place_on_a_mesh(run):
    page = run("def train_step", "jax.make_mesh")
    with jax.set_mesh(page.mesh):
        state = page.split, page.optimizer
        assert_updates_in_place(page.train_step.lower(*state, page.batch), state)


def default_dtype_on(capability, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "_default_device", lambda: types.SimpleNamespace(platform="gpu"))
        patch.setattr(hardware, "find_gpu", lambda: Gpu(capability, multiprocessors=40))
        return hardware.default_dtype()


def test_ampere_and_later_default_to_bfloat16(monkeypatch):
    assert {default_dtype_on(each, monkeypatch).name for each in (80, 90, 120)} == {"bfloat16"}


@pytest.mark.slow
def test_before_ampere_the_step_needs_no_loss_scaling(run, monkeypatch):
    page, tokens = run("def train_step"), random_tokens(2, 16)

    def gradients(dtype, denominator):
        page.loss_fn.__globals__["linear_cross_entropy"] = functools.partial(
            linear_cross_entropy, denominator=denominator
        )
        model = models.from_config(page.config, rngs=nnx.Rngs(0), dtype=dtype)
        # This optimizer's state is the last gradient. A new one, so that the step is traced again.
        optimizer = nnx.Optimizer(model, optax.trace(decay=0.0), wrt=nnx.Param)
        page.train_step(model, optimizer, tokens)
        return {
            name: each * denominator for name, each in by_name(optimizer.opt_state.trace).items()
        }

    # Each token has the share of the loss that it has in a batch of 131,072.
    got = gradients(default_dtype_on(75, monkeypatch), 131_072)
    assert_all_close(got, gradients(jnp.float32, 1))
