"""Makes the model and the optimizer that the flags ask for, and adds up micro-batches."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from common.options import Mistake
from fusedjax import models

Metrics = dict[str, Any]
# Takes the model, and gives a micro-batch's share of the loss and of each metric.
LossFn = Callable[..., tuple[jax.Array, Metrics]]

_WARM_SHARE, _MOST_NORM = 0.05, 1.0


def load_model(args: Any, checkpoint: str, is_trained: bool) -> Any:
    """A model whose own weights are not trained holds them in the dtype that it computes in."""
    options: dict[str, Any] = {
        "quantize": "nf4" if args.four_bit else None,
        "matmul_dtype": jnp.float8_e4m3fn if args.float8 else None,
    }
    if not is_trained:
        options["param_dtype"] = models.default_dtype()
    try:
        return models.from_pretrained(checkpoint, **options, remat=args.remat, axes=args.axes)
    except (OSError, ValueError) as error:
        raise Mistake(str(error)) from error


def model_and_optimizer(args: Any, steps: int) -> tuple[Any, nnx.Optimizer]:
    """The optimizer is AdamW with clipped gradients, a warm-up and a cosine's decay."""
    model = load_model(args, args.model, is_trained=args.lora_rank is None)
    if jax.tree.leaves(nnx.state(model, nnx.LoRAParam)):
        raise Mistake(f"{args.model} is an adapter. Run the job that made it again, with --merge.")
    if args.lora_rank is not None:
        models.add_lora(model, rank=args.lora_rank, rngs=nnx.Rngs(args.seed))
    warm = int(_WARM_SHARE * steps)
    rates = optax.warmup_cosine_decay_schedule(
        args.learning_rate / (warm + 1), args.learning_rate, warm, max(steps, 1)
    )
    rule = optax.chain(optax.clip_by_global_norm(_MOST_NORM), optax.adamw(rates, weight_decay=0))
    trained = nnx.Param if args.lora_rank is None else nnx.LoRAParam
    return model, nnx.Optimizer(model, rule, wrt=trained)


def load_reference(args: Any) -> Any:
    """Returns the model as it starts, or `None` if `models.without_adapters` gives that."""
    return load_model(args, args.model, is_trained=False) if args.lora_rank is None else None


def train_step(
    loss_fn: LossFn, model: Any, optimizer: nnx.Optimizer, batches: list[Any], *others: Any
) -> Metrics:
    """Updates the model by the sum of the gradients of `loss_fn(model, batch, *others)`."""
    total, metrics = jax.tree.map(jnp.zeros_like, nnx.state(model, optimizer.wrt)), []
    for batch in batches:
        total, own = _add_gradients(loss_fn, optimizer.wrt, total, model, batch, *others)
        metrics.append(own)
    found = _added(metrics) | {"gradient_norm": float(_norm(total))}
    if not jnp.isfinite(found["gradient_norm"]):
        raise Mistake("A gradient is not finite. Start again with a lower --learning-rate.")
    _update(model, optimizer, total)
    return found


def evaluate(loss_fn: LossFn, model: Any, batches: list[Any], *others: Any) -> Metrics:
    return _added([_metrics(loss_fn, model, batch, *others) for batch in batches])


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _add_gradients(loss_fn: LossFn, trained: Any, total: Any, *arguments: Any) -> Any:
    both = nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, trained), has_aux=True)
    (loss, metrics), gradients = both(*arguments)
    return jax.tree.map(jnp.add, total, gradients), {"loss": loss, **metrics}


@functools.partial(jax.jit, static_argnums=0)
def _metrics(loss_fn: LossFn, *arguments: Any) -> Metrics:
    loss, metrics = loss_fn(*arguments)
    return {"loss": loss, **metrics}


@nnx.jit(donate_argnames=("model", "optimizer"))
def _update(model: Any, optimizer: nnx.Optimizer, gradients: Any) -> None:
    optimizer.update(model, gradients)


_norm = jax.jit(optax.tree.norm)


def _added(metrics: list[Metrics]) -> Metrics:
    return jax.tree.map(lambda *parts: sum(map(float, parts)), *metrics) if metrics else {}
