"""A run's folder: its checkpoints, its metrics and, at the end, its model."""

import hashlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from flax import nnx
from tensorboardX import SummaryWriter
from tqdm import tqdm

from common.options import STARTED, Mistake
from common.training import Metrics
from fusedjax import models

# A run may go on with other values of these flags.
_FREE = {"data", "output", "evaluate_every", "save_every", "merge", "remat", "mesh", "axes"}


class Run:
    """Goes on from the folder's last checkpoint, if it has one.

    A step's data and random keys follow from its number, so a checkpoint needs only that, the
    trained weights and the optimizer's state.
    """

    def __init__(self, args: Any, steps: int, model: Any, optimizer: nnx.Optimizer) -> None:
        self.args, self.total, self.model, self.optimizer = args, steps, model, optimizer
        _check_output(args.output)
        self.settings = _settings(args)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        self.checkpoints = ocp.CheckpointManager(
            args.output.resolve() / "checkpoints", options=options
        )
        self.done = self.checkpoints.latest_step() or 0
        if self.done:
            self._restore()
        else:
            # One rename, so that a kill cannot leave half a date.
            partial = args.output / f"{STARTED}.partial"
            partial.write_text(args.today.isoformat())
            partial.replace(args.output / STARTED)
        # TensorBoard then drops what a stopped run logged after its last checkpoint.
        self.logs = SummaryWriter(args.output / "logs", purge_step=self.done + bool(self.done))
        self.started = time.perf_counter()

    def steps(self) -> Iterator[int]:
        """Yields the number of each step that is left, and saves after those that are due."""
        self.bar = tqdm(
            range(self.done, self.total), initial=self.done, total=self.total, unit="step"
        )
        for step in self.bar:
            self.done, self.started = step + 1, time.perf_counter()
            yield step
            if self.done % self.args.save_every == 0 or self.done == self.total:
                self.logs.flush()
                self._save()

    def evaluates(self) -> bool:
        """Returns whether it is time to: at the start, every so often, and at the end."""
        return self.done % self.args.evaluate_every == 0 or self.done == self.total

    def log(self, metrics: Metrics, tokens: int) -> None:
        """Records a step, which read that many tokens."""
        metrics = metrics | {"tokens_per_second": tokens / (time.perf_counter() - self.started)}
        self._write("train", metrics)
        shown = {name: metrics[name] for name in ("loss", "reward", "margin") if name in metrics}
        self.bar.set_postfix(shown | {"tokens/s": f"{metrics['tokens_per_second']:,.0f}"})

    def log_held_out(self, metrics: Metrics) -> None:
        if metrics:
            self._write("held_out", metrics)
            figures = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
            tqdm.write(f"Held out, after {self.done} steps: {figures}")

    def finish(self, tokenizer: Any) -> None:
        """Writes a folder that transformers loads, or PEFT if the adapters stay apart."""
        self.logs.close()
        folder = self.args.output / "model"
        if self.args.lora_rank is None:
            models.save_pretrained(self.model, folder)
        elif self.args.merge:
            folder = self.args.output / "merged"
            # A GPU holds the frozen weights in bfloat16, which would round most of the update away.
            models.save_pretrained(self.model, folder, dtype=jnp.float32)
        else:
            models.save_adapter(self.model, folder)
            tokenizer.save_pretrained(folder)
        print(f"Saved {folder}.")

    def _write(self, group: str, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self.logs.add_scalar(f"{group}/{name}", value, self.done)

    def _state(self) -> tuple[Any, Any]:
        return nnx.state(self.model, self.optimizer.wrt), nnx.state(self.optimizer)

    def _arrays(self) -> dict[str, jax.Array]:
        leaves = jax.tree.leaves_with_path(self._state())
        return {jax.tree_util.keystr(path, simple=True, separator="-"): x for path, x in leaves}

    def _save(self) -> None:
        parts = {
            "state": ocp.args.StandardSave(self._arrays()),
            "flags": ocp.args.JsonSave(self.settings),
        }
        self.checkpoints.save(self.done, args=ocp.args.Composite(**parts), force=True)

    def _restore(self) -> None:
        def restored(**part: Any) -> Any:
            return self.checkpoints.restore(self.done, args=ocp.args.Composite(**part))

        before = restored(flags=ocp.args.JsonRestore()).flags
        if changed := [x for x in before | self.settings if before.get(x) != self.settings.get(x)]:
            differences = (f"{x} was {before.get(x)}, not {self.settings.get(x)}" for x in changed)
            raise Mistake(
                f"{self.args.output} holds another run, in which {'; '.join(differences)}. Pass "
                "the same flags and data to go on with it, or choose another folder."
            )
        like = jax.tree.map(ocp.utils.to_shape_dtype_struct, self._arrays())
        arrays = restored(state=ocp.args.StandardRestore(like)).state
        leaves = [arrays[name] for name in self._arrays()]
        weights, state = jax.tree.unflatten(jax.tree.structure(self._state()), leaves)
        nnx.update(self.model, weights)
        nnx.update(self.optimizer, state)
        print(f"Going on after step {self.done}.")


def _check_output(folder: Path) -> None:
    """Refuses a folder with results that are not this script's own, since it would replace them."""
    if any(folder.glob("checkpoints/*[0-9]/flags/")):
        return
    found = [folder / "model", folder / "merged", *folder.glob("checkpoints/*")]
    for path in found:
        if path.exists() and not path.name.endswith("orbax-checkpoint-tmp"):
            raise Mistake(f"{path} exists, and is of no run that can go on. Choose another folder.")


def _settings(args: Any) -> dict[str, Any]:
    flags = {name: value for name, value in vars(args).items() if name not in _FREE}
    flags[STARTED] = flags.pop("today").isoformat()
    hashes = {"the data's hash": _hash([args.data])}
    for name in flags.keys() & {"model", "teacher"}:
        hashes[f"the {name}'s hash"] = _hash(sorted(Path(flags[name]).glob("*.safetensors")))
    return json.loads(json.dumps(flags | hashes))


def _hash(files: list[Path]) -> str:
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:16]
