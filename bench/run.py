"""The benchmarks. With no arguments it runs them all and rewrites docs/performance.md's figures.

Targets live here, beside what is measured. A missed one is marked, and is not a failure: times on a
shared machine move too much for that.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import grouped
import harness
import matches
import models
import packmul
import quantizing

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"

SUITES: dict[str, Callable[[], str]] = {
    "layers": matches.against_peers,
    "shapes": matches.other_shapes,
    "formats": matches.every_format,
    "rows": lambda: matches.by_rows(PAGE.with_name("speed.svg")),
    "overheads": matches.overheads,
    "generate": models.generate,
    "perplexity": models.perplexity,
    "quantize": quantizing.against_peers,
    "grouped": grouped.against_torch,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    names = parser.parse_args().suites or list(SUITES)
    if unknown := set(names) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}")
    machine = f"{harness.cpu_name()}, {harness.THREADS} threads, {packmul.available_isas()[0]}"
    for name in names:
        text = f"{SUITES[name]()}\n\n<sub>{machine}</sub>"
        print(f"\n{text}\n", flush=True)
        before, start, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
        PAGE.write_text(f"{before}{start}{text}\n{rest[rest.index('<!-- end -->') :]}")


if __name__ == "__main__":
    main()
