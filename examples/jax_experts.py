"""Train a small mixture of experts in float and with int8 products, on four CPU devices.

Each device holds two of the eight experts. The task is to match a random mixture's outputs.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, P

import packmul.jax

DEVICES, EXPERTS, CHOSEN = 4, 8, 2
WIDTH, HIDDEN, TOKENS, STEPS = 32, 64, 256, 300

jax.config.update("jax_num_cpu_devices", DEVICES)
MESH = jax.make_mesh(
    (DEVICES,), ("experts",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
)
SHARDING = {"router": P(), "up": P("experts"), "down": P("experts")}

Weights = dict[str, Array]


def random_weights(seed: int) -> Weights:
    shapes = {
        "router": (WIDTH, EXPERTS),
        "up": (EXPERTS, WIDTH, HIDDEN),
        "down": (EXPERTS, HIDDEN, WIDTH),
    }
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    return {
        name: jax.device_put(
            jax.random.normal(key, shape) / shape[-2] ** 0.5,
            jax.NamedSharding(MESH, SHARDING[name]),
        )
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }


def mixture(weights: Weights, x: Array, format: str | None) -> Array:
    def on_each_device(own: Weights, x: Array) -> Array:
        gates, experts = jax.lax.top_k(jax.nn.softmax(x @ own["router"]), CHOSEN)
        order = jnp.argsort(experts.ravel())
        product = functools.partial(
            packmul.jax.gmm,
            group_sizes=jnp.bincount(experts.ravel(), length=EXPERTS),
            group_offset=jax.lax.axis_index("experts") * len(own["up"]),
            lhs_format=format,
            rhs_format=format,
        )
        # The rows of other devices' experts come out as zeros, so a sum puts them all together.
        rows = product(jax.nn.silu(product(x[order // CHOSEN], own["up"])), own["down"])
        rows = jax.lax.psum(rows, "experts")[jnp.argsort(order)]
        return (rows.reshape(len(x), CHOSEN, WIDTH) * gates[..., None]).sum(1)

    sharded = jax.shard_map(on_each_device, mesh=MESH, in_specs=(SHARDING, P()), out_specs=P())
    return sharded(weights, x)


def train(format: str | None) -> list[float]:
    teacher = random_weights(0)
    weights = random_weights(1) | {"router": teacher["router"]}

    def step(weights: Weights, key: Array) -> tuple[Weights, Array]:
        x = jax.random.normal(key, (TOKENS, WIDTH))
        wanted = mixture(teacher, x, None)
        loss, gradients = jax.value_and_grad(
            lambda own: ((mixture(own, x, format) - wanted) ** 2).sum(1).mean()
        )(weights)
        rates = {"router": 0.01, "up": 1.0, "down": 1.0}
        return jax.tree.map(lambda w, g, rate: w - rate * g, weights, gradients, rates), loss

    losses, compiled = [], jax.jit(step)
    for key in jax.random.split(jax.random.key(2), STEPS):
        weights, loss = compiled(weights, key)
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    for format in (None, "int8"):
        losses = train(format)
        print(f"{format or 'float'}: loss {losses[0]:.4f} -> {sum(losses[-20:]) / 20:.4f}")
