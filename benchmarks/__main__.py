"""Runs the benchmarks and prints their tables. Times are in microseconds. Run nothing else meanwhile."""

import argparse
import os
import subprocess
import sys

from benchmarks import report, steps
from benchmarks.workloads import WORKLOADS

BACKENDS = ["tensorflow", "jax", "torch", "numpy"]
OTHERS = ["parts", "recipes", "native", "recompute", "published", "hub", "sizes", "data", "workers", "startup", "files"]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*WORKLOADS, *OTHERS], help=" ".join([*WORKLOADS, *OTHERS]))
    parser.add_argument("--backends", nargs="+", default=BACKENDS, choices=BACKENDS)
    parser.add_argument("--against", nargs="+", help="only these: keras, baseline, 'keras fit', 'keras fit 50'")
    parser.add_argument("--gpu", action="store_true", help="time the workloads on a GPU")
    parser.add_argument("--precision", default="float32", choices=["float32", "tf32"], help="for all contenders")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.25, help="per call, contender and round")
    parser.add_argument("--chart", metavar="FILE.png")
    args = parser.parse_args()
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # let NumPy's BLAS find its own best kernels
        os.environ.pop(name, None)
    measured = {}
    for name in (name for name in args.parts if name not in OTHERS):
        for backend in args.backends:
            print(f"measuring {name} on {backend}", file=sys.stderr, flush=True)
            setting = steps.Setting(name, backend, args.gpu, args.precision)
            measured[name, backend] = steps.measure(setting, args.rounds, args.seconds, args.against)
    if measured:
        print("\n".join(report.tables(measured)), flush=True)
    if args.chart:
        report.chart(measured, args.chart)
    for name in (name for name in args.parts if name in OTHERS):
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
        print(flush=True)


if __name__ == "__main__":
    main()
