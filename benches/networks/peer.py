"""The three networks in JAX, compiled, on one core. Reads a case as JSON, and prints its answer."""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any, TypeAlias

# Both must come before JAX starts its threads.
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = jax.Array
Json = dict[str, Any]
# From one window's head and all the particles' targets to their energies.
Energy = Callable[[Array, Array], Array]
HALF_LOG_TAU = 0.5 * math.log(math.tau)


def dense(layer: Json) -> tuple[Array, Array]:
    return jnp.array(layer["weights"]).reshape(-1, len(layer["bias"])), jnp.array(layer["bias"])


def mixture(law: Json) -> Energy:
    size = law["size"]
    below = np.reshape(law["shears"], (-1, size * (size - 1) // 2))
    count = len(below)
    shears = np.tile(np.eye(size), (count, 1, 1))
    rows, columns = np.tril_indices(size, -1)
    shears[:, rows, columns] = below
    side_by_side = jnp.array(shears.reshape(count * size, size).T)

    def energy(head: Array, targets: Array) -> Array:
        centres, logs = head[count:].reshape(2, count, size)
        scores = ((targets @ side_by_side).reshape(-1, count, size) - centres) * jnp.exp(logs)
        heights = jax.nn.log_softmax(head[:count]) + logs.sum(1) - size * HALF_LOG_TAU
        return -jax.nn.logsumexp(heights - 0.5 * (scores * scores).sum(2), axis=1)

    return energy


def flow(law: Json) -> Energy:
    size = law["size"]
    couplings = [[dense(layer) for layer in layers] for layers in law["couplings"]]

    def bounded(value: Array, limit: float) -> Array:
        return value * jax.lax.rsqrt(1 + (value / limit) ** 2)

    def energy(head: Array, targets: Array) -> Array:
        logs = bounded(head[size : 2 * size], 5)
        state = (targets - head[:size]) * jnp.exp(logs)
        biases = head[2 * size :].reshape(len(couplings), -1)
        for number, (first, second, third) in enumerate(couplings):
            digit = number // 2 % (size - 1).bit_length()
            moves = (np.arange(size) >> digit) % 2 == number % 2
            hidden = jax.nn.relu(jnp.where(moves, 0, state) @ first[0] + biases[number])
            change = jax.nn.relu(hidden @ second[0] + second[1]) @ third[0] + third[1]
            log = bounded(change[:, size:], 2) * moves
            state, logs = (state - change[:, :size] * moves) * jnp.exp(log), logs + log
        return (0.5 * state * state - logs + HALF_LOG_TAU).sum(1)

    return energy


def diffusion(law: Json) -> Energy:
    size = law["size"]
    first, second, third = (dense(layer) for layer in law["layers"])

    def ramp(value: Array) -> Array:
        return 0.5 * (value + jnp.sqrt(value * value + 1))

    def energy(head: Array, targets: Array) -> Array:
        hidden = ramp(ramp(4 * targets @ first[0] + head[2 * size : -1]) @ second[0] + second[1])
        scores = (targets - head[:size]) * jnp.exp(head[size : 2 * size])
        return hidden @ third[0][:, 0] + head[-1] + 0.5 * (scores * scores).sum(1)

    return energy


def main() -> None:
    case = json.load(sys.stdin)
    energy = {"mixture": mixture, "flow": flow, "diffusion": diffusion}[case["name"]](case["law"])
    heads = jnp.array(case["heads"])
    # A calibration moves each window's target in its own way, so no work is shared between them.
    targets = jnp.tile(jnp.array(case["targets"]), (len(heads), 1, 1))
    # All windows go in one call, as one batch or as a compiled loop. The quicker way counts.
    ways = [
        jax.jit(jax.vmap(energy)),
        jax.jit(lambda *both: jax.lax.map(lambda one: energy(*one), both)),
    ]
    best = math.inf
    for way in ways:
        for _ in range(case["rounds"]):
            began = time.perf_counter()
            energies = way(heads, targets).block_until_ready()
            best = min(best, time.perf_counter() - began)
    json.dump({"seconds": best, "energies": energies.ravel().tolist()}, sys.stdout)


if __name__ == "__main__":
    main()
