"""A mixture-of-experts layer in FP8: route, pack, two grouped products, and combine.

It runs on a Hopper GPU if torch finds one, and otherwise in the simulator. Either way the layer is the same code.
"""

import importlib.util

import ml_dtypes
import numpy as np

import tirlower
from tirlower import schedules

TOKENS, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 96, 256, 128, 4, 2


class Simulated:
    """Where the arrays live, and how a kernel is called on them."""

    arrays = np

    def put(self, array):
        return array

    def get(self, array):
        return array

    def product(self, kernel, rows, weights, index):
        out = np.zeros((len(rows), weights[0].shape[1]), ml_dtypes.bfloat16)
        kernel.simulate(*schedules.quantize_rows(rows), *weights, index, out)
        return out.astype(np.float32)


class OnGpu:
    def __init__(self, torch):
        self.arrays = torch

    def put(self, array):
        return self.arrays.from_numpy(array).cuda()

    def get(self, array):
        return array.cpu().numpy()

    def product(self, kernel, rows, weights, index):
        out = rows.new_zeros((len(rows), weights[0].shape[1]), dtype=self.arrays.bfloat16)
        kernel(*schedules.quantize_rows(rows), *weights, index, out)
        return out.float()


class Experts:
    def __init__(self, device, gate_up, down):
        self.device = device
        self.gate_up, self.down = schedules.quantize_blocks(gate_up), schedules.quantize_blocks(down)
        rows = TOKENS * TOP_K // EXPERTS
        self.expand, self.contract = (
            tirlower.build(schedules.grouped_gemm(*weights.shape, "fp8", expected_m=rows), strict=True)
            for weights in (gate_up, down)
        )

    def __call__(self, tokens, chosen, shares):
        packed = schedules.pack_tokens(tokens, chosen, EXPERTS)
        hidden = swiglu(self.device.product(self.expand, packed.rows, self.gate_up, packed.index), self.device.arrays)
        out = self.device.product(self.contract, hidden, self.down, packed.index)
        return (packed.unpack(out) * shares[..., None]).sum(1)


def swiglu(both, arrays):
    gate, up = both[..., :INTERMEDIATE], both[..., INTERMEDIATE:]
    return gate / (1 + arrays.exp(-gate)) * up


def route(logits):
    """Each token's experts, and their softmax shares."""
    chosen = np.argsort(-logits, axis=1)[:, :TOP_K]
    scores = np.exp(np.take_along_axis(logits, chosen, axis=1))
    return chosen, scores / scores.sum(axis=1, keepdims=True)


def find_device():
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
            return OnGpu(torch)
    return Simulated()


def main() -> None:
    rng = np.random.default_rng(0)
    tokens = rng.standard_normal((TOKENS, HIDDEN), np.float32)
    router, gate_up, down = (
        rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        for shape in ((EXPERTS, HIDDEN), (EXPERTS, 2 * INTERMEDIATE, HIDDEN), (EXPERTS, HIDDEN, INTERMEDIATE))
    )
    chosen, shares = route(tokens @ router.T)

    device = find_device()
    layer = Experts(device, device.put(gate_up), device.put(down))
    got = device.get(layer(device.put(tokens), chosen, device.put(shares)))

    hidden = swiglu(np.einsum("th,tkih->tki", tokens, gate_up[chosen]), np)
    want = np.einsum("tki,tkhi,tk->th", hidden, down[chosen], shares)
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    print(f"{type(device).__name__}: {error:.1%} from the unquantised layer.")
    if error > 0.1:  # e4m3 keeps three bits of each of five factors
        raise SystemExit("That is more than rounding to FP8 explains.")


if __name__ == "__main__":
    main()
