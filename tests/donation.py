"""Whether a compiled training step copies what it updates."""

import jax


def assert_updates_in_place(lowered, state):
    """Checks in XLA's memory plan that the results reuse all of one device's part of `state`."""
    memory = lowered.compile().memory_analysis()
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(state))
    assert memory.alias_size_in_bytes >= held, f"{memory.alias_size_in_bytes} of {held} are reused"
    # What is left is the loss, the metrics, and a pointer to each result.
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < held / 10
