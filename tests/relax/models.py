from tvm import relax


def function_of(compute, shapes, dtype):
    """A module whose `main` applies `compute` to tensors of these shapes."""
    builder = relax.BlockBuilder()
    parameters = [relax.Var(f"x{at}", relax.TensorType(shape, dtype)) for at, shape in enumerate(shapes)]
    with builder.function("main", parameters):
        with builder.dataflow():
            result = builder.emit_output(compute(*parameters))
        builder.emit_func_output(result)
    return builder.get()
