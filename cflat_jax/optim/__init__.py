"""The optimizers, one to a file. Import them from `cflat_jax`."""
