"""The tiled Triton matmul that other ops build on."""
