"""Experts of 768 x 2048 under `jax.jit`, against `ragged_dot` and a loop of dense products."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from grouped import INPUTS, OUTPUTS
from harness import Step, race
from report import milliseconds, ratio, table, versions

EXPERTS = 8
# Rows an expert, whether it is training, and the speed-up wanted.
WORKS = {
    "`affine4`, `fast`, 8 rows an expert": (8, False, 4.0),
    "`affine4`, `fast`, 256 rows an expert": (256, False, 2.0),
    "int8 forward and backward, 256 rows an expert": (256, True, 1.3),
}
PEERS = ("ragged_dot", "loop")


def _steps(tool: str) -> list[Step]:
    import jax
    import jax.numpy as jnp

    import packmul.jax

    random = np.random.default_rng(0)
    w = jnp.asarray(random.standard_normal((EXPERTS, INPUTS, OUTPUTS), np.float32))

    def step(rows: int, trains: bool) -> Step:
        sizes = random.multinomial(rows * EXPERTS, random.dirichlet(np.full(EXPERTS, 2.0)))
        x = jnp.asarray(random.standard_normal((sizes.sum(), INPUTS), np.float32))
        weights: Any = w
        product: Callable[[Any, Any, Any], Any]
        if tool == "ragged_dot":
            product = jax.lax.ragged_dot
        elif tool == "loop":  # which has the advantage of knowing the sizes when it is compiled
            weights, ends = list(w), list(itertools.pairwise([0, *sizes.cumsum()]))

            def product(x: Any, each: Any, _: Any) -> Any:
                return jnp.concatenate(
                    [x[a:b] @ own for (a, b), own in zip(ends, each, strict=True)]
                )
        elif trains:
            product = functools.partial(packmul.jax.gmm, lhs_format="int8", rhs_format="int8")
        else:
            weights = packmul.jax.quantize(w.mT.astype(jnp.float16), "affine4")
            product = functools.partial(packmul.jax.gmm, transpose_rhs=True, precision="fast")

        def both_ways(x: Any, weights: Any, sizes: Any) -> Any:
            out, backward = jax.vjp(lambda a, b: product(a, b, sizes), x, weights)
            return out, backward(out)

        run, given = jax.jit(both_ways if trains else product), (x, weights, jnp.asarray(sizes))
        jax.block_until_ready(run(*given))
        return Step(lambda: jax.block_until_ready(run(*given)))

    return [step(rows, trains) for rows, trains, _ in WORKS.values()]


def against_ragged_dot() -> str:
    times = race({tool: functools.partial(_steps, tool) for tool in ("packmul", *PEERS)}, 5)
    lines = []
    for i, (work, (_, _, target)) in enumerate(WORKS.items()):
        ours, *theirs = (times[tool][i].seconds for tool in ("packmul", *PEERS))
        lines.append([work, *map(milliseconds, (ours, *theirs)), ratio(min(theirs) / ours, target)])
    header = ["Work", "Ours, ms", "`ragged_dot`, ms", "A loop, ms", "Against the faster"]
    return f"{table(header, lines)}\n\n{versions('jax')}"
