"""The benchmarks that need an NVIDIA GPU. With no arguments it runs them all.

Each line is printed as it is measured, and a suite that fails does not stop the others. Targets are
for an H100.
"""

import argparse
import sys
import time
import traceback

import torch

import cuda_layers
import cuda_models
from report import table, table_row, versions

SUITES = {
    "rows": cuda_layers.by_rows,
    "shapes": cuda_layers.shapes,
    "experts": cuda_layers.experts,
    "calls": cuda_models.calls,
    "eager": cuda_models.eager,
    "peers": cuda_layers.peers,
    "formats": cuda_layers.formats,
    "routes": cuda_layers.routes,
    "graphs": cuda_models.graphs,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    names = parser.parse_args().suites or list(SUITES)
    if unknown := set(names) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}")
    print(f"{versions('torch', 'transformers')} On {torch.cuda.get_device_name()}.")
    failed = False
    for name in names:
        start, rows = time.monotonic(), SUITES[name]()
        try:
            print(f"\n{table(next(rows), [])}", flush=True)
            for row in rows:
                print(table_row(row), flush=True)
        except Exception:
            traceback.print_exc()
            failed = True
        print(f"\n<sub>{name}: {time.monotonic() - start:.0f} s</sub>", flush=True)
        torch.cuda.empty_cache()
    return failed


if __name__ == "__main__":
    sys.exit(main())
