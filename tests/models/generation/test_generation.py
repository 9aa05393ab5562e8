import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from fusedjax import Head, linear_log_probs, models, shift_labels
from fusedjax.models._generation import capacity
from fusedjax.models._generation import loop as generation
from fusedjax.models.llama.model import Llama
from tests.models.helpers import assert_close, random_tokens, randomised, shapes_in, tiny_model

KEY = jax.random.key(0)
# Whole, padded on the left, on the right, and on both sides.
MASK = np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 0, 0]], bool)
PROMPTS = np.where(MASK, random_tokens(4, 5), -100)
ENDS = [5, 5, 2, 3]


def generate(model, key=KEY, prompts=PROMPTS, segment_ids=MASK, **options):
    return models.generate(
        model, prompts, key, max_new_tokens=6, segment_ids=segment_ids, **options
    )


@jax.jit
def rerun(model, tokens, mask, temperature=1.0):
    """What docs/models.md tells a trainer to do."""
    hidden = model(tokens, segment_ids=mask.at[:, :5].max(MASK))
    labels = shift_labels(tokens, where=mask)
    return jnp.roll(linear_log_probs(hidden, model.head, labels, temperature=temperature), 1, 1)


def test_completions_follow_their_prompts_and_a_trainer_gets_the_same_log_probs():
    model = tiny_model(model_type="mistral", sliding_window=4, num_hidden_layers=2)
    tokens, mask, log_probs = generate(model, temperature=0.7, top_k=9, top_p=0.9, pad_token_id=3)
    step = np.arange(11) - np.array(ENDS)[:, None]
    np.testing.assert_array_equal(mask, (step >= 0) & (step < 6))
    prompts = np.pad(np.where(MASK, PROMPTS, 3), ((0, 0), (0, 6)), constant_values=3)
    np.testing.assert_array_equal(tokens[~mask], prompts[~mask])
    assert_close(log_probs, rerun(model, tokens, mask, 0.7))

    # Padding on the right needs no `segment_ids`.
    labels = shift_labels(tokens, where=mask)[2]
    bare = linear_log_probs(model(tokens[2]), model.head, labels, temperature=0.7)
    assert_close(bare[:-1], log_probs[2, 1:])


def test_greedy_log_probs_are_at_a_temperature_of_one():
    model = tiny_model()
    tokens, mask, log_probs = generate(model, None, temperature=0)
    assert_close(log_probs, rerun(model, tokens, mask))
    np.testing.assert_array_equal(tokens, generate(model, temperature=1e-6)[0])


def test_a_row_stops_after_any_of_its_end_tokens():
    model = tiny_model()
    free, free_mask, free_log_probs = map(np.asarray, generate(model))
    ends = [free[0, 5], free[2, 4]]
    tokens, mask, log_probs = generate(model, eos_token_id=ends, pad_token_id=ends[0])
    is_end = np.isin(free, ends) & free_mask
    np.testing.assert_array_equal(mask, free_mask & (is_end.cumsum(1) - is_end == 0))
    assert {1, 6} < set(mask.sum(1).tolist())
    np.testing.assert_array_equal(tokens[mask], free[mask])
    assert (tokens[free_mask & ~mask] == ends[0]).all()
    assert_close(log_probs, free_log_probs * mask)


def test_the_loop_ends_with_its_last_row_and_each_step_has_its_own_key():
    model, steps = tiny_model(), []

    def counted(x):
        jax.debug.callback(lambda: steps.append(1))
        return x

    model.norm = nnx.Sequential(model.norm, counted)
    # At this temperature every step has the same distribution.
    tokens, mask, _ = models.generate(
        model, [[1]] * 3, KEY, max_new_tokens=900, temperature=1e9, eos_token_id=[*range(9)]
    )
    jax.effects_barrier()
    assert mask.sum(1).max() <= len(steps) < mask.sum(1).max() + capacity.ROUND < 200
    assert len(np.unique(tokens[mask])) > mask.sum() / 2


@pytest.mark.slow
def test_the_checkpoints_end_and_pad_ids_are_the_defaults():
    def lengths_and_pad(model, **options):
        tokens, mask, _ = generate(model, **options)
        return int(mask[0].sum()), int(tokens[1, 0])

    free = generate(tiny_model())[0][0].tolist()
    model = tiny_model(eos_token_id=free[6], pad_token_id=-1)
    assert lengths_and_pad(model) == (2, free[6])
    assert lengths_and_pad(model, eos_token_id=(), pad_token_id=4) == (6, 4)

    def with_generation_config(text):
        companions = (("generation_config.json", text.encode()),)
        model.origin = dataclasses.replace(model.origin, companions=companions)
        return model

    settings = f'{{"eos_token_id": [999, {free[7]}], "pad_token_id": 9}}'
    assert lengths_and_pad(with_generation_config(settings)) == (2, 9)  # Both files' ids end a row.
    model = tiny_model(eos_token_id=None)
    assert lengths_and_pad(with_generation_config(settings)) == (3, 9)
    with pytest.raises(ValueError, match=r"generation_config\.json must hold a JSON object"):
        generate(with_generation_config("{"))
    generate(model, KEY, PROMPTS.clip(0), None, eos_token_id=2, pad_token_id=0)


def assert_same(got, want):
    jax.tree.map(np.testing.assert_array_equal, got, want)


def test_a_float_mask_and_a_top_k_that_is_off_change_nothing():
    model = tiny_model()
    want = generate(model)
    assert_same(generate(model, segment_ids=MASK.astype(np.float32)), want)
    assert_same(generate(model, top_k=0), want)
    assert_same(generate(model, top_k=-1), want)


def test_without_a_mask_the_pad_id_marks_the_padding():
    model, prompts = tiny_model(pad_token_id=0, eos_token_id=2), np.where(MASK, PROMPTS, 0)
    want = generate(model)
    assert_same(generate(model, prompts=prompts, segment_ids=None), want)
    traced = jax.jit(lambda prompts, pad: generate(model, KEY, prompts, None, pad_token_id=pad))
    tokens, mask, log_probs = traced(np.where(MASK, PROMPTS, 7), 7)
    assert_same((tokens[mask], mask), (want[0][mask], want[1]))
    assert_close(log_probs, want[2])


@pytest.mark.wide
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"pad_token_id": 0, "eos_token_id": [2, 0]}, {}),
        ({"pad_token_id": 0, "eos_token_id": 2}, {"eos_token_id": 0}),
        # A chat's turns end with this id, whatever is to end the completion.
        ({"pad_token_id": 0, "eos_token_id": 0}, {"eos_token_id": 2}),
        ({"eos_token_id": 0}, {}),
        ({"model_type": "qwen2"}, {}),  # It has neither id, and 0 only fills the result.
    ],
)
def test_an_end_id_or_a_made_up_pad_id_is_text(settings, options):
    model, prompts = tiny_model(**settings), np.where(MASK, PROMPTS, 0)
    want = generate(model, KEY, prompts, np.ones_like(MASK), **options)
    assert_same(generate(model, KEY, prompts, None, **options), want)


@pytest.mark.slow
def test_a_pad_token_that_only_the_tokenizer_names_is_text():
    model, prompts = tiny_model(eos_token_id=2), np.array([[1, 5, 6, 7]])
    tokenizer = b'{"pad_token": "<s>", "added_tokens_decoder": {"1": {"content": "<s>"}}}'
    companions = (("tokenizer_config.json", tokenizer),)
    model.origin = dataclasses.replace(model.origin, companions=companions)
    want = generate(model, KEY, prompts, np.ones_like(prompts))
    assert_same(generate(model, KEY, prompts, None), want)


@pytest.mark.parametrize("end_id", [0, 2])
def test_prompts_without_a_mask_go_on_as_in_transformers(end_id, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    model = tiny_model(pad_token_id=0, eos_token_id=end_id)
    models.save_pretrained(model, tmp_path)
    prompts = np.array([[5, 6, 7, 8, 9], [0, 0, 0, 8, 9], [0, 6, 0, 0, 9], [5, 0, 7, 0, 9]])
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    want = reference.generate(torch.tensor(prompts), max_new_tokens=1, **options)
    tokens, _, log_probs = generate(model, None, prompts, None, temperature=0)
    np.testing.assert_array_equal(tokens[:, :6], want.sequences)
    assert_close(log_probs[:, 5], want.logits[0].log_softmax(-1).amax(-1))


def test_new_weights_keys_and_numbers_do_not_recompile():
    first = generate(tiny_model())[0]
    compiled = generation.sample_all._cache_size()
    np.testing.assert_array_equal(generate(tiny_model(), jax.random.PRNGKey(0))[0], first)
    for tokens, _, _ in [
        generate(tiny_model(seed=1)),
        generate(tiny_model(), jax.random.key(1)),
        generate(tiny_model(), temperature=jnp.float32(3)),
        generate(tiny_model(), temperature=0, pad_token_id=5),
    ]:
        assert (tokens != first).any()
    assert generation.sample_all._cache_size() == compiled


class CappedLlama(Llama):
    @property
    def head(self):
        # The padding would win every draw.
        bias = jnp.where(jnp.arange(131) < 100, jnp.cos(jnp.arange(131)), 1e4)
        return Head.tied(super().head.kernel, bias, scale=1.7, softcap=3.0, vocab_size=100)


@pytest.mark.slow
def test_the_whole_head_is_honoured():
    origin = tiny_model(tie_word_embeddings=True).origin
    options = {"dtype": jnp.float32, "param_dtype": jnp.float32, "remat": False}
    model = randomised(nnx.eval_shape(lambda: CappedLlama(origin, **options, rngs=nnx.Rngs(0))), 0)
    tokens, mask, log_probs = generate(model, temperature=1.3)
    assert tokens[mask].max() < 100
    assert_close(log_probs, rerun(model, tokens, mask, 1.3))


@pytest.mark.slow
def test_adapters_count_and_dropout_is_off_in_half_precision():
    model, rngs = tiny_model(dtype=jnp.bfloat16), nnx.Rngs(0)
    layer = model.layers[0]
    layer.self_attn.v_proj = nnx.LoRA(24, 3, 12, base_module=layer.self_attn.v_proj, rngs=rngs)
    model.lm_head = nnx.LoRA(24, 3, 131, base_module=model.lm_head, rngs=rngs)
    dropout = nnx.Dropout(0.5, rngs=rngs)
    layer.mlp = nnx.Sequential(layer.mlp, dropout)
    tokens, mask, log_probs = generate(randomised(model, seed=2))
    assert not dropout.deterministic
    assert {parameter.dtype for parameter in jax.tree.leaves(nnx.state(model, nnx.Param))} == {
        np.dtype("float32")
    }
    model.eval()
    assert log_probs.dtype == jnp.float32
    assert_close(log_probs, rerun(model, tokens, mask), 2e-2)


@pytest.mark.slow
def test_under_jit_and_grad_bad_rows_give_nan_and_the_rest_are_unchanged():
    @jax.jit
    @functools.partial(nnx.grad, has_aux=True)
    def traced(model, prompts, segment_ids, temperature):
        results = generate(model, KEY, prompts, segment_ids, temperature=temperature)
        return results[2][0].sum(), results

    model, unknown_id = tiny_model(), np.where(np.arange(4)[:, None] > 0, 131, PROMPTS)
    wrong_masks = np.array([[1] * 5, [0] * 5, [1, 0, 1, 1, 0], [1, 1, 2, 0, 0]])
    want, _, want_log_probs = generate(model, temperature=0.5)
    for prompts, segment_ids in [(PROMPTS.clip(0), wrong_masks), (unknown_id, MASK.astype(int))]:
        gradients, (tokens, mask, log_probs) = traced(model, prompts, segment_ids, 0.5)
        np.testing.assert_array_equal(tokens[0], want[0])
        assert_close(log_probs[0], want_log_probs[0])
        assert mask[1:].any(1).all()
        assert np.isnan(log_probs[1:][mask[1:]]).all()
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients))


@pytest.mark.slow
def test_vmap_over_keys():
    model, keys = tiny_model(), jax.random.split(KEY, 2)
    tokens, _, _ = jax.vmap(lambda key: generate(model, key))(keys)
    np.testing.assert_array_equal(tokens, [generate(model, key)[0] for key in keys])


@pytest.mark.slow
def test_rows_split_over_devices():
    devices = jax.devices("cpu")[:2]
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=devices)
    with jax.default_device(devices[0]):
        model = tiny_model()
        ends = generate(model, temperature=0)[0][:2, 6].tolist()  # One shard stops early.

        def greedy(prompts, mask):
            return generate(model, KEY, prompts, mask, temperature=0, top_p=0.9, eos_token_id=ends)

        want = greedy(PROMPTS, MASK)
        inputs = jax.device_put((PROMPTS, MASK), NamedSharding(mesh, P("data")))
        manual = jax.shard_map(greedy, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
        for got in (greedy(*inputs), jax.jit(manual)(*inputs)):
            np.testing.assert_array_equal(got[0], want[0])
            assert_close(got[2], want[2])


@pytest.mark.wide
@pytest.mark.parametrize("shape", [(1,), (2, 3, 2), (0, 4)])
def test_any_leading_axes(shape):
    results = models.generate(tiny_model(), np.ones(shape, np.uint8), KEY, max_new_tokens=1)
    assert {each.shape for each in results} == {(*shape[:-1], shape[-1] + 1)}
    assert (results[2][..., -1] < 0).all()


def test_a_long_prompt_makes_no_logits_and_no_square_array():
    model, prompts = tiny_model(vocab_size=4001), np.ones((1, 8193), np.int32)
    jaxpr = jax.make_jaxpr(lambda: models.generate(model, prompts, KEY, max_new_tokens=4096))()
    assert max(map(np.prod, shapes_in(jaxpr.jaxpr))) <= 4 * 512 * 512


@pytest.mark.wide(4)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": {}}, "`model` must come from"),
        ({"tokens": np.ones((2, 0), int)}, "length of at least 1"),
        ({"tokens": [[1, 2, 131]] * 2}, "from 0 to 130. Received 131"),
        ({"segment_ids": [[1, 1, 1], [0, 0, 0]]}, "only padding in row 1"),
        ({"segment_ids": [[1, 0, 1], [1, 1, 1]]}, "padding within a prompt in row 0"),
        ({"segment_ids": [[1, 1, 2], [1, 1, 1]]}, "one sequence in each row"),
        ({"segment_ids": [1, 1, 1]}, r"tokens' shape, \(2, 3\)"),
        ({"key": None}, "`key` must be one JAX random key"),
        ({"key": 0}, r"Received 0. Pass `jax.random.key\(seed\)`"),
        ({"key": jax.random.split(KEY)}, r"shape \(2,\)"),
        ({"max_new_tokens": 0}, "`max_new_tokens` must be at least 1"),
        ({"max_new_tokens": jnp.int32(3)}, "static argument"),
        ({"temperature": -1}, "`temperature` must be finite and at least 0"),
        ({"top_k": -2}, "`top_k` must be at least 1, or None, 0 or -1 .* Received -2"),
        ({"top_k": False}, "`top_k` sets array shapes"),
        ({"tokens": [[1, 2], [7, 7]], "pad_token_id": 7}, "Row 1 .* only .* 7.*`segment_ids`"),
        ({"tokens": [[5, 6], [7]]}, "Pad its rows to one length"),
        ({"segment_ids": [[1, 1, 0.5], [1, 1, 1]]}, "Received 0.5"),
        ({"top_p": 0}, "`top_p` must be finite and above 0"),
        ({"top_p": 90}, "`top_p` must be between 0 and 1"),
        ({"min_p": 2}, "`min_p` must be between 0 and 1"),
        ({"repetition_penalty": 0}, "`repetition_penalty` must be finite and above 0"),
        ({"suppress_tokens": [5, 131]}, "`suppress_tokens` must be from 0 to 130. Received 131"),
        ({"suppress_tokens": [0, 1], "vocab_size": 2}, "must leave a token"),
        ({"group_size": 0}, "`group_size` must be at least 1"),
        ({"max_running": 0}, "`max_running` must be at least 1"),
        ({"cache_tokens": 31}, "a whole row, which takes 32 here. Received 31"),
        ({"progress": "yes"}, "`progress` must be True or False"),
        ({"eos_token_id": [1, 131]}, "`eos_token_id` must be from 0 to 130. Received 131"),
        ({"eos_token_id": [[1, 2]]}, "an id or a list of ids"),
        ({"pad_token_id": -100}, "`pad_token_id` must be from 0 to 130"),
        ({"pad_token_id": 1.0}, "`pad_token_id` must hold integer"),
    ],
)
def test_bad_inputs(options, message):
    good = {"model": tiny_model(), "tokens": np.ones((2, 3), int), "key": KEY, "max_new_tokens": 2}
    with pytest.raises((TypeError, ValueError), match=message):
        models.generate(**good | options)
