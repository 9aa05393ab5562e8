"""`head_of` finds each family's head, and refuses one that is not a plain matmul."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from flax import nnx
from tunix.models.qwen3.model import Qwen3

from fusedjax.integrations.tunix import head_of
from tests.integrations.tunix.compare import gap
from tests.integrations.tunix.models import FAMILIES, tiny, with_lora, with_qwix

TIED = [("llama3", "weight_tying")]
TIED += [(family, "use_tied_embedding") for family in ("qwen2", "qwen3", "qwen3.5")]
HIDDEN = np.random.default_rng(0).standard_normal((2, 3, 16), np.float32)


def logits_of(head):
    logits = HIDDEN @ np.asarray(head.kernel.T if head.is_tied else head.kernel)
    return logits if head.softcap is None else head.softcap * np.tanh(logits / head.softcap)


@pytest.mark.parametrize(("family", "tying"), [(family, None) for family in FAMILIES] + TIED)
def test_the_head_gives_the_models_logits(family, tying):
    model = tiny(family, **({tying: True} if tying else {}))
    head = head_of(model)
    assert head.is_tied == (tying is not None or family.startswith("gemma"))
    assert gap(logits_of(head), model.compute_final_logits(HIDDEN)) < 1e-5


def test_the_softcap_is_the_one_that_gemma_reads():
    model = tiny("gemma2")
    model.final_logits_softcap = None
    assert head_of(model).softcap is None


@pytest.mark.parametrize("family", FAMILIES)
def test_the_check_adds_nothing_to_a_program(family):
    graph, state = nnx.split(tiny(family))
    assert not jax.make_jaxpr(lambda state: head_of(nnx.merge(graph, state)))(state).eqns


def rule(module_path):
    return [qwix.QuantizationRule(module_path=module_path, weight_qtype="int8")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: with_lora(model, "lm_head"), "no adapter.*w_lora_a.*`module_path`"),
        (lambda model: with_qwix(model, qwix.PtqProvider(rule("lm_head"))), "not be quantised"),
        (lambda model: with_qwix(model, qwix.QtProvider(rule("lm_head"))), "`__call__` is"),
    ],
    ids=["lora", "stored in int8", "rounded to int8 in training"],
)
def test_an_adapted_or_quantised_head_is_refused(change, message):
    model = change(tiny())
    for find in (head_of, nnx.jit(head_of)):
        with pytest.raises(ValueError, match=message):
            find(model)


def test_an_adapter_on_a_tied_table_is_refused():
    with pytest.raises(ValueError, match=r"input_embedding_lora_a.*`model.embedder`"):
        head_of(with_lora(tiny("gemma2"), "embedder"))


def test_other_layers_may_be_quantised():
    model = with_qwix(tiny(), qwix.QtProvider(rule("layers.*")))
    assert gap(logits_of(head_of(model)), model.compute_final_logits(HIDDEN)) < 1e-5


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda model, logits: logits * 0.99, "`compute_final_logits` is 1.0e-02"),
        (lambda model, logits: logits.at[..., -1].set(-jnp.inf), "`compute_final_logits` is"),
        (lambda model, logits: logits[..., :-2], "`compute_final_logits` is inf"),
        (lambda model, logits: logits + model.bias[...], "does not run on `lm_head.w` alone"),
    ],
    ids=["scaled", "a banned token", "cut", "a bias that is still 0"],
)
def test_a_subclass_with_other_logits_is_refused(finish, message):
    class Changed(Qwen3):
        def compute_final_logits(self, x):
            return finish(self, super().compute_final_logits(x))

    model = tiny()
    model.__class__ = Changed
    model.bias = nnx.Param(jnp.zeros(()))
    with pytest.raises(ValueError, match=message):
        nnx.jit(head_of)(model)


def test_another_layout_is_refused():
    linear, model = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), tiny()
    with pytest.raises(TypeError, match=r"Llama, Qwen or Gemma.*`Linear`.*`embedder`"):
        head_of(linear)
    model.lm_head = linear
    with pytest.raises(TypeError, match=r"`model.lm_head` must keep its weights in `w`"):
        head_of(model)


def test_only_the_integration_needs_tunix():
    program = (
        "import sys, fusedjax, fusedjax.integrations; assert 'tunix' not in sys.modules; "
        "sys.modules['tunix'] = None; import fusedjax.integrations.tunix"
    )
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "pip install 'google-tunix" in error.splitlines()[-1]
