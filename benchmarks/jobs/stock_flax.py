"""The same models and losses with Flax's, Optax's and JAX's own ops, on the same parameters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen

import fusedjax
from benchmarks.jobs.problems import KL_WEIGHT, Batch

# The models that are written out below. Stock JAX has no grouped matmul that fits on a card.
MODEL_TYPES = ("llama", "qwen3_5_text")


def sft(model: Any, teacher: None, batch: Batch) -> jax.Array:
    return -_log_probs(model, batch.tokens).mean()


def packed_sft(model: Any, teacher: None, batch: Batch) -> jax.Array:
    return -_log_probs(model, batch.tokens, batch).mean(where=batch.positions[:, 1:] > 0)


def grpo(model: Any, teacher: None, batch: Batch) -> jax.Array:
    log_probs, advantages = _log_probs(model, batch.tokens), batch.advantages[:, None]
    ratio = jnp.exp(log_probs - jax.lax.stop_gradient(log_probs))
    gap = batch.ref_log_probs[:, :-1] - log_probs
    surrogate = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
    return (KL_WEIGHT * (jnp.expm1(gap) - gap) - surrogate).mean()


def distillation(model: Any, teacher: Any, batch: Batch) -> jax.Array:
    log_q, log_p = (jax.nn.log_softmax(_logits(each, batch.tokens)) for each in (model, teacher))
    log_mixture = jnp.logaddexp(log_q, log_p) - jnp.log(2)
    halves = (jnp.exp(each) * (each - log_mixture) / 2 for each in (log_q, log_p))
    return jnp.add(*halves).sum(-1).mean()


LOSSES = {"SFT": sft, "packed SFT": packed_sft, "GRPO": grpo, "distillation": distillation}


def attend(query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: Any) -> jax.Array:
    """Causal attention. JAX's takes packing as a `[length, length]` mask for each row."""
    ids = None if segment_ids is None else segment_ids[:, None, :, None]
    has_cudnn = jax.default_backend() == "gpu" and jax.default_device.value is None
    return jax.nn.dot_product_attention(
        *(query, key, value),
        mask=None if ids is None else ids == ids.mT,
        is_causal=True,
        implementation="cudnn" if has_cudnn else "xla",
    )


def _log_probs(model: Any, tokens: jax.Array, packed: Batch | None = None) -> jax.Array:
    logits = _logits(model, tokens, packed)
    return -optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])


def _logits(model: Any, tokens: jax.Array, packed: Batch | None = None) -> jax.Array:
    config, table = model.config, model.embed_tokens.embedding[...]
    x, layer_fn = table[tokens], functools.partial(_layer, config, packed)
    for layer in model.layers:
        x = (jax.checkpoint(layer_fn) if model.remat else layer_fn)(layer, x)
    return (_norm(config, model.norm, x)[:, :-1] @ table.T).astype(jnp.float32)


def _layer(config: Any, packed: Batch | None, layer: Any, x: jax.Array) -> jax.Array:
    normed = _norm(config, layer.input_layernorm, x)
    if hasattr(layer, "linear_attn"):
        x += _delta_net(layer.linear_attn, normed)
    else:
        x += _attention(config, packed, layer.self_attn, normed)
    normed, mlp = _norm(config, layer.post_attention_layernorm, x), layer.mlp
    return x + mlp.down_proj(jax.nn.silu(mlp.gate_proj(normed)) * mlp.up_proj(normed))


def _norm(config: Any, norm: Any, x: jax.Array) -> Any:
    is_zero_centred = config.architecture.startswith("Qwen3_5")
    scale = norm.scale[...].astype(jnp.float32) + is_zero_centred
    return linen.RMSNorm(config.rms_norm_eps, x.dtype).apply({"params": {"scale": scale}}, x)


def _attention(config: Any, packed: Batch | None, layer: Any, x: jax.Array) -> jax.Array:
    query = _heads(layer.q_proj(x), config.head_dim * (1 + layer.is_gated))
    key, value = (_heads(each(x), config.head_dim) for each in (layer.k_proj, layer.v_proj))
    if layer.is_gated:
        query, gate = jnp.split(query, 2, axis=-1)
        query, key = _norm(config, layer.q_norm, query), _norm(config, layer.k_norm, key)
    positions = jnp.arange(x.shape[1]) if packed is None else packed.positions
    radians = positions[..., None, None] * jnp.array(config.rotary.frequencies)
    query, key = _rotate(query, radians), _rotate(key, radians)
    output = attend(query, key, value, None if packed is None else packed.segment_ids)
    output = output * jax.nn.sigmoid(gate) if layer.is_gated else output
    return layer.o_proj(jax.lax.collapse(output, 2))


def _rotate(x: jax.Array, radians: jax.Array) -> jax.Array:
    cos, sin, pairs = jnp.cos(radians), jnp.sin(radians), radians.shape[-1]
    first, second, rest = jnp.split(x, (pairs, 2 * pairs), axis=-1)
    parts = first * cos - second * sin, second * cos + first * sin, rest
    return jnp.concatenate(parts, axis=-1, dtype=x.dtype)


def _delta_net(layer: Any, x: jax.Array) -> jax.Array:
    """Flax has no delta rule, so this takes ours in plain JAX."""
    keys = layer.num_key_heads * layer.key_dim
    mixed = jnp.split(jax.nn.silu(layer.conv1d(layer.in_proj_qkv(x))), (keys, 2 * keys), axis=-1)
    query, key, value = map(_heads, mixed, (layer.key_dim, layer.key_dim, layer.value_dim))
    log_decay, beta = layer._gates(layer.in_proj_a(x), layer.in_proj_b(x))
    output, _ = fusedjax.gated_delta_rule(query, key, value, log_decay, beta, implementation="xla")
    output = layer.norm(output) * jax.nn.silu(_heads(layer.in_proj_z(x), layer.value_dim))
    return layer.out_proj(jax.lax.collapse(output, 2))


def _heads(x: jax.Array, head_dim: int) -> jax.Array:
    return x.reshape(*x.shape[:2], -1, head_dim)
