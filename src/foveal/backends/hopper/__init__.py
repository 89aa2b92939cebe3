"""Gluon parts that Hopper kernels share. Only a Hopper back end imports them, on first use."""
