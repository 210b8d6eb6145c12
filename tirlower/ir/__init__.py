"""Helpers for reading and building TIR, and the operations and annotations that tirlower adds to it."""
