"""Times fusedjax beside bare matmuls, plain XLA and its PyTorch peers: `python -m benchmarks`."""
