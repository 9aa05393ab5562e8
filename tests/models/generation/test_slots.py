"""Groups, slots and pages. However rows are scheduled, each gives what the whole model does."""

import contextlib
import dataclasses
import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fusedjax import Axes, linear_log_probs, models, shift_labels
from fusedjax.models._generation import capacity, loop
from fusedjax.models._generation.schedule import Schedule
from tests.models.helpers import assert_close, random_tokens, randomised, tiny_model
from tests.models.meshes import make_mesh, needs_eight_devices
from tests.models.qwen3_5 import helpers as qwen

KEY = jax.random.key(0)
LENGTHS = np.array([37, 1, 16, 17, 33, 5])
PROMPTS, MASK = random_tokens(6, 37), np.arange(37) < LENGTHS[:, None]
ENDS = [*range(5)]  # A row has about 26 tokens.
MODELS = {
    "llama": lambda: tiny_model(),
    "windowed": lambda: tiny_model(model_type="mistral", sliding_window=9),
    "mixed": lambda: tiny_model(
        model_type="qwen3",
        head_dim=8,
        num_hidden_layers=2,
        use_sliding_window=True,
        sliding_window=18,
        layer_types=["sliding_attention", "full_attention"],
    ),
    "hybrid": lambda: qwen.small_qwen(qwen.TEXT),
}


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(capacity, "PAGE", 16)
    monkeypatch.setattr(capacity, "PIECE", 48)


def generate(model, prompts=PROMPTS, mask=MASK, **options):
    options = {"max_new_tokens": 50, "eos_token_id": ENDS, "group_size": 2} | options
    return models.generate(model, prompts, KEY, segment_ids=mask, **options)


@jax.jit
def trainers_log_probs(model, tokens, mask):
    return jnp.roll(
        linear_log_probs(model(tokens), model.head, shift_labels(tokens, where=mask)), 1, 1
    )


def assert_same(got, want, tolerance=1e-5):
    np.testing.assert_array_equal(got[:2], want[:2])
    assert_close(got[2], want[2], tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_freed_slot_starts_afresh(name):
    model = MODELS[name]()
    want = tokens, mask, log_probs = generate(model)
    assert_close(log_probs, trainers_log_probs(model, tokens, mask), 2e-5)
    assert mask.sum(1).min() < 16 < 32 < mask.sum(1).max()
    assert_same(generate(model, max_running=1), want, 2e-5)


@pytest.mark.wide
@pytest.mark.parametrize("name", MODELS)
def test_rows_that_run_out_of_pages_wait_and_go_on(name, monkeypatch):
    model, options = MODELS[name](), {"eos_token_id": [0], "repetition_penalty": 1.5}
    least = 64 if name == "windowed" else 112
    # The planner would leave so few pages only one or two slots.
    plan_for = capacity.plan_for
    monkeypatch.setattr(
        capacity, "plan_for", lambda *x: dataclasses.replace(plan_for(*x), slots=12)
    )
    assert_same(
        generate(model, cache_tokens=least + 16, **options), generate(model, **options), 2e-5
    )


@pytest.mark.slow
def test_strict_settings_of_jax():
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"), warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        _, mask, _ = generate(MODELS["hybrid"](), max_new_tokens=2, top_p=0.9, max_running=3)
    assert mask.any(1).all()


@pytest.mark.slow
def test_a_group_is_its_prompt_repeated_and_its_rows_differ():
    model = tiny_model()
    tokens, *_ = got = generate(model, group_size=3, max_running=5)
    assert_same(got, generate(model, PROMPTS.repeat(3, 0), MASK.repeat(3, 0), group_size=1))
    assert len(np.unique(tokens, axis=0)) == 18


@pytest.mark.wide
@pytest.mark.parametrize("shape", [(4,), (2, 3, 4)])
def test_a_group_repeats_the_first_axis(shape):
    prompts = random_tokens(*shape)
    tokens, _, _ = generate(tiny_model(), prompts, None, max_new_tokens=1)
    np.testing.assert_array_equal(tokens[..., :4], np.atleast_2d(prompts).repeat(2, 0))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixed", "hybrid"])
def test_the_kernels_sample_what_xla_does(name, name_implementation):
    options = {"max_new_tokens": 3, "max_running": 3, "top_k": 20}
    model = MODELS[name]()
    want = generate(model, PROMPTS[2:4, :17], MASK[2:4, :17], **options)
    model.set_attributes(implementation=name_implementation("triton").implementation)
    assert_same(generate(model, PROMPTS[2:4, :17], MASK[2:4, :17], **options), want, 2e-5)


def test_prompts_take_the_trainers_norms_and_steps_take_xlas(monkeypatch):
    seen = {}

    def spy(name, real):
        def call(model, *others):
            seen[name] = model.layers[0].input_layernorm.implementation
            return real(model, *others)

        monkeypatch.setattr(loop, name, call)

    spy("prefill", loop.prefill)
    spy("decode_round", loop.decode_round)
    jax.eval_shape(lambda model: generate(model, max_new_tokens=13), tiny_model())
    assert seen == {"prefill": None, "decode_round": "xla"}


@pytest.mark.slow
@needs_eight_devices
@pytest.mark.wide
@pytest.mark.parametrize(("name", "kind"), [("mixed", "Explicit"), ("hybrid", "Auto")])
def test_each_shard_of_a_mesh_schedules_its_own_prompts(name, kind, tmp_path):
    settings = {"intermediate_size": 36} if name == "mixed" else {}
    config = json.loads(MODELS[name]().origin.config_json) | settings
    model = randomised(models.from_config(config, rngs=nnx.Rngs(0)), 0)
    models.save_pretrained(model, tmp_path)
    want = generate(model, PROMPTS[:5], MASK[:5])
    with jax.set_mesh(make_mesh(kind, data=4, tensor=2)):
        split = models.from_pretrained(tmp_path, axes=Axes(batch="data", heads="tensor"))
        assert_same(generate(split, PROMPTS[:5], MASK[:5], max_running=8), want, 2e-5)


@pytest.mark.slow
def test_adapters_ride_in_the_merged_matmuls_and_wrappers_still_run():
    model, rngs = tiny_model(model_type="qwen2", num_hidden_layers=2), nnx.Rngs(0)
    first, second = model.layers
    for owner, name in [(first.self_attn, f"{x}_proj") for x in "qvoq"] + [(first.mlp, "up_proj")]:
        base = getattr(owner, name)
        sizes = base.in_features, 3, base.out_features
        setattr(owner, name, nnx.LoRA(*sizes, base_module=base, rngs=rngs))
    first.mlp.down_proj = nnx.LoRALinear(37, 24, lora_rank=2, dtype=model.dtype, rngs=rngs)
    second.self_attn.k_proj = nnx.Sequential(second.self_attn.k_proj, jnp.tanh)
    tokens, mask, log_probs = generate(randomised(model, 1), max_new_tokens=3)
    assert_close(log_probs, trainers_log_probs(model, tokens, mask), 2e-5)


def test_a_small_update_of_an_adapter_is_not_rounded_away():
    model = tiny_model(dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
    mlp = model.layers[0].mlp
    # The base's terms cancel in pairs, and would swamp the update if it were added to them.
    for each in (mlp.gate_proj, mlp.up_proj):
        each.kernel[...] = 30 * each.kernel[:, jnp.arange(37) // 2]
    mlp.down_proj.kernel[...] = (
        jnp.ones((37, 24), jnp.bfloat16) * jnp.array([*18 * (1, -1), 0])[:, None]
    )
    mlp.down_proj = nnx.LoRA(37, 1, 24, base_module=mlp.down_proj, rngs=nnx.Rngs(0))
    before = generate(model, max_new_tokens=1, temperature=0)
    mlp.down_proj.lora_a[...] = jnp.ones((37, 1))
    mlp.down_proj.lora_b[...] = 1e-3 * jnp.cos(jnp.arange(24))[None]
    assert (generate(model, max_new_tokens=1, temperature=0)[0] != before[0]).any()


def test_a_penalty_and_suppressed_tokens_are_transformers(tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    model = tiny_model()
    models.save_pretrained(model, tmp_path)
    options = {"max_new_tokens": 20, "repetition_penalty": 1.7, "suppress_tokens": [*range(40)]}
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    want = reference.generate(torch.tensor(PROMPTS), do_sample=False, **options)
    got = models.generate(model, PROMPTS, None, temperature=0, max_running=4, **options)
    np.testing.assert_array_equal(got[0], want)
    assert_close(got[2], trainers_log_probs(model, *got[:2]))


def test_ids_without_a_token_are_never_drawn():
    def drawn(**options):
        tokens, mask, log_probs = generate(model, temperature=1e3, **options)
        np.testing.assert_allclose(log_probs[mask], -np.log(131), rtol=1e-2)
        return set(tokens[mask].tolist())

    model = tiny_model()
    files = {
        "tokenizer.json": {
            "model": {"vocab": {"a": 5, "b": 7}},
            "added_tokens": [{"content": "c", "id": 9}],
        },
        "added_tokens.json": {"d": 100, "e": 500},
    }
    companions = tuple((name, json.dumps(each).encode()) for name, each in files.items())
    model.origin = dataclasses.replace(model.origin, companions=companions)
    assert drawn(eos_token_id=[130]) == {5, 7, 9, 100, 130}
    assert drawn(eos_token_id=[130], suppress_tokens=[7]) == {5, 9, 100, 130}
    assert drawn(eos_token_id=[130], vocab_size=3) == {0, 1, 2, 130}


def test_a_traced_end_id_without_a_token_is_drawn():
    options = {"temperature": 1e3, "vocab_size": 3, "suppress_tokens": [1]}
    tokens, mask, _ = jax.jit(lambda end: generate(tiny_model(), eos_token_id=end, **options))(130)
    assert set(tokens[mask].tolist()) == {0, 2, 130}


def test_progress_counts_every_row(capsys):
    _, mask, _ = generate(tiny_model(), max_running=3, progress=True)
    jax.effects_barrier()
    last = capsys.readouterr().err.split("\r")[-1]
    assert "100%" in last
    assert f"12 of 12 rows, {mask.sum()} tokens" in last


def planned(monkeypatch, model, free, **options):
    monkeypatch.setattr(capacity, "free_bytes", lambda *_: free)
    request = capacity.Request(64, 160, 8, 1600)._replace(**options)
    return capacity.plan_for(model, None, request)


def test_less_memory_gives_fewer_pages_and_then_fewer_slots(monkeypatch):
    model = tiny_model(num_hidden_layers=8)
    whole, tight, tighter = (planned(monkeypatch, model, each) for each in (1e9, 5e8, 6e7))
    assert (whole.slots, whole.pages) == (512, 64 * 10 + 512 * 100)
    assert (tight.slots, tight.pages) == (512, whole.pages // 2)
    assert tighter.slots < 512
    assert planned(monkeypatch, model, 5.1e8) == tight
    with pytest.raises(MemoryError, match=r"512 rows of 160 \+ 1600 tokens. Lower `max_new_tok"):
        planned(monkeypatch, model, 1e6)
    assert planned(monkeypatch, MODELS["windowed"](), 1e9).pages == 64 * 2 + 512 * 2


def test_there_are_no_slots_that_the_pages_cannot_fill(monkeypatch):
    model = tiny_model(num_hidden_layers=8)
    assert planned(monkeypatch, model, 1e9, cache_tokens=16 * (10 + 8 * 25)).slots == 8
    assert planned(monkeypatch, model, 5e8, can_end=False).slots == 256


def test_more_memory_never_refuses_a_request(monkeypatch):
    model, fits = tiny_model(intermediate_size=512, vocab_size=20_000), []
    for free in np.geomspace(1e6, 3e7, 60):
        with contextlib.suppress(MemoryError):
            fits.append(False)
            fits[-1] = bool(planned(monkeypatch, model, free, prompts=1, group=1, steps=40_000))
    assert fits == sorted(fits) != fits[::-1]


@pytest.mark.slow
def test_the_loop_holds_each_pool_once_and_merges_its_matmuls():
    model = tiny_model(head_dim=128, num_hidden_layers=2)
    run = jax.jit(lambda model: generate(model, max_new_tokens=4000, max_running=8))
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = run.lower(jax.device_get(model)).compile()
    pools = 2 * 2 * (6 * 48 + 8 * 4000) * 2 * 128 * 4
    assert pools < compiled.memory_analysis().temp_size_in_bytes < 1.2 * pools
    products = [line for line in compiled.as_text().splitlines() if " dot(" in line]
    assert sum("= f32[8,74]" in line for line in products) == 2


@pytest.mark.wide(2)
@pytest.mark.parametrize("seed", range(8))
def test_a_random_schedule_never_shares_a_page_and_ends(seed):
    rng = np.random.default_rng(seed)
    prompts, group, slots = (int(rng.integers(1, most)) for most in (30, 5, 12))
    plan = capacity.Capacity(1, prompts, group, 70, 90, slots, 0, (None, 20), seed % 2 == 0, True)
    plan = dataclasses.replace(plan, pages=sum(plan.columns(None)) + seed**2 // 2)
    lengths, left = (
        jnp.asarray(rng.integers(70, size=prompts)),
        rng.integers(1, 91, prompts * group),
    )
    next_piece, with_piece, for_round, after_round = map(
        jax.jit,
        (Schedule.next_piece, Schedule.with_piece, Schedule.for_round, Schedule.after_round),
    )
    schedule, ended = Schedule.empty(plan, jnp.int32(0), prompts), []
    for _ in range(12 * len(left)):
        while ((piece := next_piece(schedule, lengths)).prompts >= 0).any():
            schedule = with_piece(schedule, piece)
        schedule = for_round(schedule)
        now = jax.device_get(schedule)
        rows, ages = np.asarray(schedule.rows()), np.minimum(now.ages + plan.round, plan.steps)
        held = np.where(now.prompts < 0, 0, np.asarray(lengths)[now.prompts]), ages * (rows >= 0)
        for window, *tables in zip(plan.windows, now.prompt_pages, now.own_pages, strict=True):
            pages = np.concatenate([each[each >= 0] for each in tables])
            assert len(set(pages)) == len(pages)
            assert (pages < plan.pool_pages(window)).all()
            for table, tokens in zip(tables, held, strict=True):
                np.testing.assert_array_equal(
                    table >= 0, 16 * np.arange(table.shape[1]) < tokens[:, None]
                )
        # The oldest row could otherwise run out of pages with no other row to take them from.
        assert (now.prompt_pages[0] >= 0).sum() + plan.columns(None)[1] <= plan.pages
        is_running = (rows >= 0) & (ages < left[rows])
        ended += rows[(rows >= 0) & ~is_running].tolist()
        schedule = after_round(schedule, ages, is_running)
        if not schedule.has_work():
            break
    assert sorted(ended) == [*range(len(left))]
