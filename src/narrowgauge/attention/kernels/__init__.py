"""The Gluon kernels of attention, and the parts that only they use."""
