import numpy as np
import pytest

import tirlower
from tests.schedules.trials import numpy_type


def as_array(tensor, torch):
    """The same bytes, with the same strides."""
    dtype = numpy_type(str(tensor.dtype).removeprefix("torch."))
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]
    return np.asarray(tensor.detach().view(integers).numpy()).view(dtype)


@pytest.fixture(scope="module")
def built():
    """The kernels that the operators have built. They take CPU tensors, and run in the simulator."""
    torch = pytest.importorskip("torch")
    from tirlower.torch import dense, grouped, operators

    kernels = []

    def build(sch):
        kernel = tirlower.build(sch)
        kernels.append(kernel)
        return lambda *tensors: kernel.simulate(*(as_array(tensor, torch) for tensor in tensors))

    def forget_calls():
        dense._prepare.cache_clear()
        grouped._prepare.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operators, "build", build)
        patch.setattr(operators, "_kernels", {})
        forget_calls()
        yield kernels
    forget_calls()
