"""CuPy's uploads and downloads. Takes a size in MiB."""

import sys

import cupy
import numpy as np
from figures import print_figure, speeds


def main() -> None:
    host = np.random.default_rng(0).random(int(sys.argv[1]) << 18, np.float32)
    gpu, back = cupy.zeros(host.shape, host.dtype), np.zeros_like(host)

    def upload() -> None:
        gpu.set(host)
        cupy.cuda.runtime.deviceSynchronize()

    def is_right(got: object) -> bool:
        return bool(np.array_equal(np.asarray(got), host))

    print_figure("Upload", "CuPy", speeds(host.nbytes, upload, lambda _: is_right(gpu.get())))
    values = speeds(host.nbytes, lambda: gpu.get(out=back), is_right)
    print_figure("Download into existing memory", "CuPy", values)
    values = speeds(host.nbytes, gpu.get, is_right, runs=3)
    print_figure("Download into new memory, first time", "CuPy", values)


if __name__ == "__main__":
    main()
