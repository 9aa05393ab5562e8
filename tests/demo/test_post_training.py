"""The three post-training demos, at small sizes."""

import re

import jax
import numpy as np
import pytest

from fusedjax import models
from fusedjax._runtime import default_device as hardware
from fusedjax.demo import distill, dpo, grpo, training
from fusedjax.demo._harness import experiments, plan, side_by_side, sorting, tokens
from fusedjax.demo._harness.command_line import main
from fusedjax.demo._harness.side_by_side import Run
from tests.demo.test_command_line import error_of
from tests.donation import assert_updates_in_place


@pytest.fixture(autouse=True)
def _small_models(monkeypatch):
    config = plan.model_config
    monkeypatch.setattr(experiments, "_VOCAB_SIZE", 300)
    monkeypatch.setattr(experiments, "_HELD_OUT_ROWS", 4)
    monkeypatch.setattr(
        plan, "model_config", lambda *args, **sizes: config(*args, **sizes | {"layers": 1})
    )


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("one two three four five six seven\n" * 200)
    return str(tmp_path / "text.txt")


def run(capsys, *arguments):
    """Returns the report's figures by label, having checked what every demo must show."""
    main(list(arguments))
    output, progress = capsys.readouterr()
    assert re.search(r"Implementation: (xla|triton), because \w+", output)
    assert "fusedjax: 100%" in progress
    assert "whole logits: 100%" in progress
    assert "The curves follow each other" in output
    rows = re.findall(r"^(.+?) +(-?\d+\.\d{4}) +(-?\d+\.\d{4})$", output, re.MULTILINE)
    figures = {label: np.array(cells, float) for label, *cells in rows}
    if jax.default_backend() == "cpu":  # An accelerator trains in bfloat16.
        # Only the first half, since one token sampled differently would part GRPO's two runs.
        np.testing.assert_allclose(*np.transpose([*figures.values()][:5]), atol=1e-3)
    return figures


@pytest.mark.slow
def test_grpo_raises_the_reward(capsys, monkeypatch):
    # In bfloat16 the two runs soon sample different tokens, and 3 seeds in 10 then part by chance.
    monkeypatch.setattr(hardware, "default_dtype", lambda: np.dtype("float32"))
    figures = run(capsys, "grpo", "--steps", "40", "--batch-size", "16")
    assert (figures["Reward, steps 37 to 40"] > figures["Reward, steps 1 to 4"] + 0.1).all()


@pytest.mark.slow
def test_grpo_s_first_step_is_on_policy_however_the_sampler_rounds(monkeypatch):
    generate = models.generate

    def rounded_differently(*arguments, **options):
        tokens, mask, log_probs = generate(*arguments, **options)
        return tokens, mask, log_probs - 0.3 * mask

    monkeypatch.setattr(models, "generate", rounded_differently)
    monkeypatch.setattr(hardware, "default_dtype", lambda: np.dtype("float32"))
    model, _ = experiments.sorting_with_grpo("llama").start()
    (batch, _), _ = grpo.collect(
        model, *next(sorting.prompts(1, 4)), sorting.reward, jax.random.key(0)
    )
    _, metrics = jax.jit(grpo.fused_loss)(model, model, batch)
    assert metrics["clip_ratio"] == 0
    rollout = batch[-1]
    np.testing.assert_allclose(rollout.sampler_ratio[rollout.mask], np.exp(0.3), rtol=1e-4)


@pytest.mark.slow
def test_every_step_updates_its_model_and_optimizer_in_place():
    model, _ = state = experiments.sorting_with_grpo("llama").start()
    (batch, _), _ = grpo.collect(
        model, *next(sorting.prompts(1, 4)), sorting.reward, jax.random.key(0)
    )
    rows, other = batch[0].tokens, jax.tree.map(np.array, model)
    pairs = dpo.as_batch(*next(tokens.shuffled_pairs([np.asarray(rows)])), 64)
    for demo, arguments in [
        (training, [rows]),
        (grpo, [other, batch]),
        (dpo, [other, pairs]),
        (distill, [other, rows]),
    ]:
        assert_updates_in_place(demo.train_step.lower(*state, *arguments, demo.fused_loss), state)


@pytest.mark.slow
def test_dpo_widens_the_margin(text, capsys):
    figures = run(capsys, "dpo", "--text", text, "--steps", "10", "--batch-size", "4")
    assert not figures["Held-out margin, before"].any()
    assert (figures["Held-out margin, after"] > 2).all()
    assert (figures["Held-out accuracy, after"] == 1).all()


@pytest.mark.slow
def test_the_student_nears_its_teacher(text, capsys):
    figures = run(capsys, "distill", "--text", text, "--steps", "15", "--batch-size", "4")
    for name in ("Held-out KL from the teacher", "Held-out cross-entropy"):
        assert (figures[f"{name}, after"] < figures[f"{name}, before"] / 4).all()


def test_the_sorting_task():
    prompts, mask = next(sorting.prompts(1, 50))
    for row, kept in zip(prompts, mask, strict=True):
        assert re.fullmatch(r"\d{2,4}=\.*", "".join(sorting.SYMBOLS[each] for each in row))
        np.testing.assert_array_equal(kept, row != sorting.END)

    def reward(completion):
        return sorting.reward(*([*map(sorting.SYMBOLS.index, x)] for x in ("314=", completion)))

    assert [*map(reward, ["134.", "124.", "1.", "13444", "."])] == [1, 0.75, 0.25, 0.6, 0]


def test_a_pair_shares_its_prompt_and_its_words():
    rows = np.arange(48).reshape(3, 16)
    pairs, is_completion = next(tokens.shuffled_pairs([rows]))
    np.testing.assert_array_equal(pairs[:, 0], rows)
    np.testing.assert_array_equal(np.sort(pairs[:, 1]), rows)
    differs = pairs[:, 0] != pairs[:, 1]
    assert differs.any(1).all()
    assert not (differs & ~is_completion[:, 1]).any()
    assert (is_completion.sum(-1) == 12).all()


def test_the_report_says_when_the_curves_part_or_one_is_missing():
    rising = Run([0.0, 0.5, 1.0], {"Step time, median": "1.0 ms"})
    for is_sampled in (False, True):
        report = side_by_side.report("Reward", rising, Run([0, 0.3, 1], rising.cells), is_sampled)
        assert "The curves part" in report
        assert ("one sampled token" in report) == is_sampled
    assert "Whole logits did not fit" in side_by_side.report("Reward", rising, None)


def test_mistakes_give_one_line(text, tmp_path, monkeypatch):
    assert "copy the loop in fusedjax/demo/dpo.py" in error_of("dpo", "--model", tmp_path)
    assert "Leave --text out" in error_of("grpo", "--text", text)
    assert "absent.txt" in error_of("distill", "--text", tmp_path / "absent.txt")

    def exhausted(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(side_by_side, "_measure", exhausted)
    monkeypatch.setattr(experiments, "_trained", exhausted)
    assert "smaller --batch-size" in error_of("grpo")
    assert "smaller --batch-size" in error_of("distill", "--text", text)


@pytest.mark.slow
@pytest.mark.parametrize("demo", ["cross-entropy", "grpo"])
@pytest.mark.parametrize("architecture", ["qwen3.5", "mixtral"])
def test_the_other_architectures_learn(architecture, demo):
    """Only fusedjax's half, since each takes seconds to compile."""
    if demo == "grpo":
        experiment = experiments.sorting_with_grpo(architecture, steps=30, rows=16)
        steps = [*experiment.train(*experiment.start(), experiment.losses[0])]
        curve = [-metrics["reward"] for _, metrics in steps]
    else:
        model = jax.jit(plan.from_scratch(architecture).make_model)()
        optimizer = training.make_optimizer(model, 1e-2, 10)
        batches = tokens.batches(np.arange(700) % 7, 10, 2, 16)
        steps = [*training.train(model, optimizer, batches, training.fused_loss)]
        curve = [loss for _, loss in steps]
    layer = steps[-1][0].layers[0]
    assert hasattr(layer, "linear_attn") or hasattr(layer.mlp, "experts")
    assert np.mean(curve[-3:]) < np.mean(curve[:3]) - (0.05 if demo == "grpo" else 1)
