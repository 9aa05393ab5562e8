"""Tunix's own models, tiny and with random weights."""

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from tunix.models.gemma import model as gemma
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma4 import model as gemma4
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3p5 import model as qwen3p5

VOCAB = 202
_SIZES = {
    "num_layers": 1,
    "embed_dim": 16,
    "hidden_dim": 24,
    "num_heads": 2,
    "head_dim": 8,
    "num_kv_heads": 2,
}
_LLAMA = {"vocab_size": VOCAB, "rope_theta": 10_000, "norm_eps": 1e-6}
_FLOAT32 = {"dtype": jnp.float32, "param_dtype": jnp.float32}
# Each cap is low enough to bend these models' logits.
_GEMMA2 = {
    "num_embed": VOCAB,
    "final_logit_softcap": 3.0,
    "use_post_attn_norm": True,
    "use_post_ffw_norm": True,
    "attention_types": (gemma.AttentionType.GLOBAL,),
}
_GEMMA3 = {"num_embed": VOCAB, "sliding_window_size": 4, "param_dtype": jnp.float32}
_GEMMA4 = _GEMMA3 | {"final_logit_softcap": 2.0, "per_layer_input_dim": 4, "global_key_size": 8}
FAMILIES = {
    "llama3": (llama3.Llama3, llama3.ModelConfig, _LLAMA),
    "qwen2": (qwen2.Qwen2, qwen2.ModelConfig, _LLAMA),
    "qwen3": (qwen3.Qwen3, qwen3.ModelConfig, _LLAMA),
    "qwen3.5": (
        qwen3p5.Qwen3p5,
        qwen3p5.ModelConfig,
        _LLAMA | _FLOAT32 | {"full_attention_interval": 1},
    ),
    "gemma2": (gemma.Gemma, gemma.ModelConfig, _GEMMA2),
    "gemma3": (gemma3.Gemma3, gemma3.ModelConfig, _GEMMA3),
    "gemma4": (gemma4.Gemma4, gemma4.ModelConfig, _GEMMA4),
}


def tiny(family="qwen3", *, seed=0, **options):
    kind, config, defaults = FAMILIES[family]
    model = nnx.eval_shape(lambda: kind(config(**_SIZES | defaults | options), rngs=nnx.Rngs(0)))
    randomise(model, nnx.Param, seed)
    return model


def randomise(model, kind, seed):
    rng = np.random.default_rng(seed)

    def draw(like):
        values = rng.standard_normal(like.shape) * 0.3 + (like.ndim == 1)
        return jax.device_put(values.astype(like.dtype))

    nnx.update(model, jax.tree.map(draw, nnx.state(model, kind)))


def with_qwix(model, provider):
    """Applies the provider's rules in one program, where eager calls would compile hundreds."""
    zeros, mask = np.zeros((2, 2), int), np.ones((2, 2, 2), bool)

    @nnx.jit
    def apply(model):
        return qwix.quantize_model(model, provider, zeros, zeros, None, mask, rngs=nnx.Rngs(0))

    return apply(model)


def with_lora(model, module_path=".*q_proj|.*gate_proj", rank=2, **options):
    provider = qwix.LoraProvider(module_path=module_path, rank=rank, alpha=2.0, **options)
    return with_qwix(model, provider)
