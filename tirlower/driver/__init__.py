"""From a schedule to a kernel: the pipeline, code generation, the cache and the dumps."""
