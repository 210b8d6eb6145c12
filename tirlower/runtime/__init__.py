"""Launches compiled kernels. It imports none of the compiler."""
