"""Build a bf16 matmul, write the IR after each pass, say why each barrier is there, and check the result."""

import argparse
import sys
import time

import ml_dtypes
import numpy as np
import tvm

import tirlower
from tirlower import schedules

TARGET = "cuda -arch=sm_90a"
SIMULATED_SHAPE = (256, 256, 256)  # the simulator follows every thread, so it gets a corner of the problem


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "MNK":
        parser.add_argument(name, type=int, nargs="?", default=4096)
    parser.add_argument("--dump-dir", default="ir")
    options = parser.parse_args()
    shape = (options.M, options.N, options.K)

    start = time.perf_counter()
    kernel = tirlower.build(schedules.matmul(*shape), target=TARGET, dump_dir=options.dump_dir)
    print(f"Built {kernel} in {time.perf_counter() - start:.1f} s. Its IR and CUDA are in {options.dump_dir}.")
    print(f"\n{kernel.shared_memory}\n")
    for sync in dict.fromkeys(kernel.syncs):
        print(f"{sync.kind:13}{sync.reason} [{sync.inserted_by}]")

    on_gpu = tvm.cuda().exist and tvm.cuda().compute_version == "9.0"
    if not on_gpu:
        shape = tuple(map(min, shape, SIMULATED_SHAPE))
        print(f"\nThere is no Hopper GPU here, so the simulator runs a {shape} product and looks for races.")
        kernel = tirlower.build(schedules.matmul(*shape), target=TARGET)
    m, n, k = shape
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, k), "float32").astype(ml_dtypes.bfloat16) for rows in (m, n))
    c = np.full((m, n), np.nan, ml_dtypes.bfloat16)
    if on_gpu:
        tensors = [tvm.runtime.tensor(array, tvm.cuda()) for array in (a, b, c)]
        kernel(*tensors)
        c = tensors[-1].numpy()
    else:
        kernel.simulate(a, b, c)

    expected = a.astype("float32") @ b.astype("float32").T
    error = np.linalg.norm(c.astype("float32") - expected) / (np.linalg.norm(expected) or 1)
    print(f"\nRelative error against fp32: {error:.1e}")
    if not error < 1e-2:
        sys.exit("That is too large.")


if __name__ == "__main__":
    try:
        main()
    except tirlower.TirlowerError as error:
        sys.exit(f"{type(error).__name__}: {error}")
