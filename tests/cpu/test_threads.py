"""The CPU handlers under many callers, few cores and little memory.

Each scenario runs in a fresh process, as `python -m tests.cpu.test_threads NAME`, because XLA
sizes its thread pool once. A deadlock ends in that process's time limit.
"""

import functools
import hashlib
import os
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jax_xpu_dnn as xdnn
from tests.cases import Case, three_passes
from tests.harness import F16, F32, I8, Backend, custom_calls, python, randoms

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and CPU affinity")

NATIVE = Backend("native")
# Winograd, direct, depthwise, and sums in segments and in parts, each enough for several threads.
LAYERS = (
    Case((2, 16, 16, 48), 48, padding=1),
    Case((2, 33, 33, 24), 40, stride=2),
    Case((2, 40, 40, 64), 64, padding=1, groups=64),
    Case((2, 8, 8, 70), 24, kernel=4),
    Case((2, 6, 20_000), 5, kernel=4, padding=1),
)


def attention(query, key, bias):
    """Three heads, whose chunks are tasks if there are more threads, and which share a bias."""
    causal = functools.partial(xdnn.dot_product_attention, is_causal=True)
    result, pullback = jax.vjp(causal, query, key, key, bias)
    return pullback(result), xdnn.dot_product_attention(query[:1], key, key)


def every_kernel(layers, matrices, sequences):
    with xdnn.fast_math():
        passes = [three_passes(case)(*arrays) for case, arrays in zip(LAYERS, layers, strict=True)]
    a, b = matrices
    return (
        passes,
        xdnn.matmul(a, b, post_ops=["gelu"]),
        xdnn.matmul(a[:2], b),
        attention(*sequences),
    )


def arguments():
    layers = [randoms(case.x, case.w, case.y) for case in LAYERS]
    return layers, randoms((40, 3000), (3000, 200)), randoms((400, 3, 8), (600, 3, 8), (400, 600))


def digest(results):
    contents = (np.asarray(x).tobytes() for x in jax.tree.leaves(results))
    return hashlib.sha256(b"".join(contents)).hexdigest()


def print_digests(function, callers, calls):
    """Prints each different result of so many calls."""
    args = arguments()
    program = NATIVE.compile(function, *args)
    with ThreadPoolExecutor(callers) as pool:
        print(*set(pool.map(lambda _: digest(program(*args)), range(calls))))


def one_caller():
    print_digests(every_kernel, callers=1, calls=1)


def many_callers():
    print_digests(every_kernel, callers=16, calls=64)


def on_one_core(scenario):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    scenario()


def many_devices():
    """Each device computes the same, and then holds its thread until all the others have."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "devices")
    assert mesh.size > len(os.sched_getaffinity(0))

    @jax.shard_map(mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False)
    def on_each(*args):
        results = every_kernel(*args)
        return jax.lax.pmax(results, "devices"), jax.lax.pmin(results, "devices")

    def agreed(*args):
        return jax.tree.map(lambda a, b: jax.numpy.where(a == b, a, np.nan), *on_each(*args))

    print_digests(agreed, callers=1, calls=4)


def process_bytes(*, resident):
    return int(Path("/proc/self/statm").read_text().split()[resident]) * resource.getpagesize()


def many_calls():
    """Prints what 100,000 calls of each handler add to the process.

    Twenty at a time run in a loop. An eager product, which takes threads, comes between.
    """
    case = Case((1, 4, 4, 4), 4, padding=1)

    def step(_, arrays):
        y, dx, dw = three_passes(case)(*arrays)
        return xdnn.matmul(dx, dw[0, 0], post_ops=["relu"]), dw, y

    arrays = jax.device_put(tuple(np.zeros(shape, F32) for shape in (case.x, case.w, case.y)))
    twenty = NATIVE.compile(functools.partial(jax.lax.fori_loop, 0, 20, step), arrays)
    assert len(custom_calls(twenty)) == 4
    a, b = jax.device_put(randoms((96, 112), (112, 96)))
    sizes = []
    with xdnn.use_backend("native"):
        for rounds in (500, 5_000):
            for _ in range(rounds):
                jax.block_until_ready((twenty(arrays), xdnn.matmul(a, b)))
            sizes.append(process_bytes(resident=True))
    print(sizes[1] - sizes[0])


def little_memory():
    """The one output's window takes 128 MB as f32. The program must still work afterwards."""
    x, w = jax.device_put((np.ones((1, 1, 2**15), F16), np.ones((2**10 + 1, 2**15, 1), I8)))
    program = NATIVE.compile(functools.partial(xdnn.convolution, padding=2**9), x, w)
    assert program(x, w).item() == 2**15
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (process_bytes(resident=False) + 2**25, limits[1]))
    try:
        program(x, w).block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # By JAX's path of dispatch.
        print(error)
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert program(x, w).item() == 2**15


def calls_with_pauses():
    """Each call wakes a helper, which may change cores. Prints the threads' affinities."""
    a = jax.device_put(np.ones((256, 256), F32))
    program = NATIVE.compile(xdnn.matmul, a, a)
    for _ in range(300):
        assert np.min(np.asarray(program(a, a))) == 256
        time.sleep(0.001)
    time.sleep(0.2)
    print({tuple(sorted(os.sched_getaffinity(int(x)))) for x in os.listdir("/proc/self/task")})


SCENARIOS = {
    "calls_with_pauses": calls_with_pauses,
    "one_caller": one_caller,
    "many_callers": many_callers,
    "many_callers_on_one_core": functools.partial(on_one_core, many_callers),
    "many_devices_on_one_core": functools.partial(on_one_core, many_devices),
    "many_calls": many_calls,
    "little_memory": little_memory,
}


@functools.cache
def output_of(scenario, **variables):
    process = python("-m", "tests.cpu.test_threads", scenario, JAX_PLATFORMS="cpu", **variables)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize(
    ("scenario", "variables"),
    [
        ("many_callers", {}),
        ("many_callers_on_one_core", {}),
        ("many_callers_on_one_core", {"PJRT_NPROC": "12"}),
        ("many_devices_on_one_core", {"JAX_NUM_CPU_DEVICES": "8"}),
    ],
    ids=str,
)
def test_no_deadlock_and_the_same_bits(scenario, variables):
    assert output_of(scenario, **variables) == output_of("one_caller", PJRT_NPROC="1")


def test_no_thread_stays_pinned():
    assert output_of("calls_with_pauses").strip() == str({tuple(sorted(os.sched_getaffinity(0)))})


def test_calls_do_not_grow_the_process():
    """The smallest leak, of 32 bytes a call, would add 3.2 MB."""
    assert int(output_of("many_calls", PJRT_NPROC="2")) < 2_000_000


def test_failed_allocation_is_an_error():
    assert "RESOURCE_EXHAUSTED: jax_xpu_dnn: out of memory" in output_of("little_memory")


if __name__ == "__main__":
    SCENARIOS[sys.argv[1]]()
