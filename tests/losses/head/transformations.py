"""Nestings of JAX's transformations. Each takes a mean loss and a batch of four rows."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P


def vmap_of_grad(loss, hidden, kernel, labels):
    return jax.vmap(jax.value_and_grad(loss, (0, 1)), (0, None, 0))(hidden, kernel, labels)


def grad_of_vmap(loss, hidden, kernel, labels):
    def total(hidden, kernel):
        heads = jax.vmap(jax.vmap(loss, (0, None, 0)), (None, 0, None))
        return (
            heads(hidden, jnp.stack([kernel, -kernel]), labels) * jnp.arange(1.0, 5)[None]
        ).sum()

    return jax.value_and_grad(total, (0, 1))(hidden, kernel)


def grad_of_scan_of_checkpoint(loss, hidden, kernel, labels):
    def total(hidden, kernel):
        step = jax.checkpoint(lambda total, row: (2 * total + loss(row[0], kernel, row[1]), None))
        return jax.lax.scan(step, jnp.zeros(()), (hidden, labels))[0]

    return jax.value_and_grad(total, (0, 1))(hidden, kernel)


def reverse_jacobian(loss, hidden, kernel, labels):
    return jax.jacrev(lambda kernel: loss(hidden, kernel, labels) * jnp.array([1.0, -2.0]))(kernel)


def data_mesh():
    devices = jax.devices()
    return Mesh(devices[:4] if len(devices) >= 4 else devices[:1], ("data",))


def summed_over_shards(loss):
    @jax.shard_map(mesh=data_mesh(), in_specs=(P("data"), P(), P("data")), out_specs=P())
    def total(hidden, kernel, labels):
        return jax.lax.psum(loss(hidden, kernel, labels) * (labels >= 0).sum(), "data")

    return total


def grad_of_shard_map(loss, hidden, kernel, labels):
    return jax.value_and_grad(summed_over_shards(loss), (0, 1))(hidden, kernel, labels)


def shard_map_of_grad(loss, hidden, kernel, labels):
    specs = (P("data"), P(), P("data"))

    @jax.shard_map(mesh=data_mesh(), in_specs=specs, out_specs=specs[:2])
    def gradients(hidden, kernel, labels):
        return jax.grad(loss, (0, 1))(hidden, kernel, labels)

    return gradients(hidden, kernel, labels)


TRANSFORMS = [
    vmap_of_grad,
    grad_of_vmap,
    grad_of_scan_of_checkpoint,
    reverse_jacobian,
    grad_of_shard_map,
    shard_map_of_grad,
]
