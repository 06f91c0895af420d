"""Building blocks that kernels are assembled from."""
