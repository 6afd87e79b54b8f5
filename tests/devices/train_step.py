"""A data-parallel step on four devices, checked against NumPy. It prints its cache hits.

train_step.py CACHE_DIRECTORY                 one process with four devices
train_step.py CACHE_DIRECTORY PORT RANK       one of two processes, with two devices each
"""

import functools
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import _jax
from numpy.lib.stride_tricks import sliding_window_view

# Importing the package must not start a backend, or `jax.distributed` could not follow.
import jax_xpu_dnn as xdnn


def join_on_loopback(port, rank):
    # The collectives would listen on the host name's address, and JAX has no option for that.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        coordinator_address=f"127.0.0.1:{port}",
        coordinator_bind_address=f"127.0.0.1:{port}",
        num_processes=2,
        process_id=rank,
        cluster_detection_method="deactivate",
        initialization_timeout=60,
    )


def step(x, w, bias):
    def loss(w):
        return xdnn.convolution(x, w, bias, post_ops="square").sum()

    return jax.value_and_grad(loss)(w)


def check(kind):
    rng = np.random.default_rng(0)
    x, w, bias = (rng.standard_normal(s, np.float32) for s in [(8, 9, 4), (3, 4, 5), (5,)])
    windows = sliding_window_view(x.astype(np.float64), 3, axis=1)
    y = np.einsum("npct,tco->npo", windows, w) + bias

    mesh = jax.make_mesh((4,), ("data",), axis_types=(kind,))
    args = [
        jax.make_array_from_callback(a.shape, NamedSharding(mesh, spec), a.__getitem__)
        for a, spec in [(x, P("data")), (w, P()), (bias, P())]
    ]
    compiled = jax.jit(step).lower(*args).compile()
    assert compiled.as_text().count('custom_call_target="jax_xpu_dnn_') == 2
    assert " all-gather(" not in compiled.as_text()
    loss, gradient = compiled(*args)
    np.testing.assert_allclose(loss, (y**2).sum(), rtol=1e-5)
    np.testing.assert_allclose(gradient, np.einsum("npct,npo->tco", windows, 2 * y), atol=1e-3)


def main(cache_directory, port=None, rank=None):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4 if port is None else 2)
    jax.config.update("jax_compilation_cache_dir", cache_directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if port is not None:
        join_on_loopback(port, int(rank))
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    with xdnn.use_backend("native"):
        check(AxisType.Auto)
        check(AxisType.Explicit)
    hits, misses = (events.count(f"/jax/compilation_cache/cache_{n}") for n in ("hits", "misses"))
    print(f"processes={jax.process_count()} hits={hits} misses={misses}")


if __name__ == "__main__":
    main(*sys.argv[1:])
