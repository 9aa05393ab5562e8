"""What the NNX and the Linen layers share. It reads their attributes, and imports no Flax."""
