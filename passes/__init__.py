"""The lowering passes, one to a file."""
