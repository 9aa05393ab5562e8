import pytest

from benchmarks.jobs import optimizers


@pytest.mark.slow
@pytest.mark.usefixtures("quick_cpu_compilation")
def test_every_way_lowers_the_held_out_loss(monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    monkeypatch.setattr(optimizers, "CONFIG", optimizers.CONFIG | sizes)
    monkeypatch.setattr(optimizers, "RATE", 1e-3)
    results = optimizers.measure(pretraining_steps=2, steps=3, held_out_batches=1)
    assert len(results["after"]) == 4
    assert all(loss < results["before"] for loss in results["after"].values())
