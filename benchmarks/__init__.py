"""Times fusedjax beside the floor, plain XLA and its PyTorch peers: `python -m benchmarks`."""
