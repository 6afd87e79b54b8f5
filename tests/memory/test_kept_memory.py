"""A large program keeps the memory of its temporaries between calls, and nothing else changes."""

import concurrent.futures
import gc
import logging
import resource
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.transform.memory.pool import POOL, Claim, Place, Plan, Pool

pytestmark = pytest.mark.cpu_kernels

MB = 1 << 20
ROWS = 2560  # Each temporary has 40 MB, which the C library would map afresh in every call.
W = np.random.default_rng(0).normal(size=(4, 4096)).astype(np.float32)


def rows(count=ROWS):
    return jnp.asarray(np.random.default_rng(count).normal(size=(count, 4)), jnp.float32)


def wide(x):
    return (x @ W) @ W.T


def new_function():
    return lambda x: wide(x)


def faults(call):
    """Those of the best of a few steady calls.

    A thread maps its own scratch memory when it first takes part, which on a busy machine is late.
    """
    counts = []
    while len(counts) < 10 and 0 not in counts[2:]:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        jax.block_until_ready(call())
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return min(counts[2:])


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def spare_addresses():
    return {x.unsafe_buffer_pointer() for x in jax.live_arrays() if x.dtype == np.uint8 and x.ndim}


def as_compiled(step, *args):
    """The result without kept memory."""
    return step.lower(*args).compile()(*args)


@pytest.fixture(autouse=True)
def nothing_is_kept_before():
    gc.collect()
    POOL.forget(POOL._plans())
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def test_a_steady_call_has_no_page_faults_and_the_same_bits():
    step, x = xdnn.accelerate(jax.grad(lambda x: jnp.sum(jnp.tanh(x @ W) @ W.T * x))), rows()
    assert faults(lambda: step(x)) < 16  # Even huge pages would take more.
    np.testing.assert_array_equal(step(x), as_compiled(step, x))


def test_a_value_too_large_to_store_gets_no_spare():
    step, x = xdnn.accelerate(lambda x: (x[:, None] * x)[:2]), np.ones(1 << 23, np.float32)
    for _ in range(2):
        assert np.all(np.asarray(step(x)) == 1)
    assert not POOL._plans()


def test_spares_leave_a_limited_address_space_to_the_process(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (100 * MB, 100 * MB))
    step, x = xdnn.accelerate(new_function()), rows()
    np.testing.assert_array_equal(step(x), as_compiled(step, x))
    assert POOL.kept_bytes() == 0


def test_the_temporaries_of_a_loop_are_kept():
    step = xdnn.accelerate(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: wide(x) / 4096, x))
    x = rows()
    assert faults(lambda: step(x)) < 16


def test_temporaries_that_only_xla_has_are_kept():
    """It keeps a mask's random bits, which are eight times as large."""

    def loss(x, key):
        mask = jax.random.bernoulli(key, 0.9, (ROWS, 4096))
        return jnp.sum(jnp.where(mask, x @ W, 0) @ W.T * x)

    step, x, key = xdnn.accelerate(jax.grad(loss)), rows(), jax.random.key(0)
    assert faults(lambda: step(x, key)) < 16


def test_a_small_function_keeps_nothing():
    step = xdnn.accelerate(new_function())
    step(rows(64))
    assert POOL.kept_bytes() == 0


def test_the_function_is_traced_and_compiled_once(caplog):
    traces = []

    def counted(x):
        traces.append(x.shape)
        return wide(x)

    step, x = xdnn.accelerate(counted), rows()
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for _ in range(3):
            step(x)
    assert traces == [x.shape]
    assert caplog.text.count("XLA compilation of jit(counted)") == 1


def test_each_spare_keeps_its_position():
    """Otherwise those that XLA leaves alone would get pages too."""
    pool, claim = Pool(), Claim()
    plan = Plan(Place(None, None), (2 * MB, MB, MB, MB), 5 * MB)
    first = pool.take(plan, claim)
    pool.put_back(plan, first)
    assert [*map(id, pool.take(plan, claim))] == [*map(id, first)]


def test_many_shapes_and_functions_keep_about_as_much_as_the_largest():
    steps = [xdnn.accelerate(new_function()) for _ in range(2)]
    for count in 1280, 1600, 2048, 2560, 1400:
        for step in steps:
            step(rows(count))
            assert 0 < POOL.kept_bytes() <= 1.25 * 40 * MB


def test_smaller_programs_use_the_memory_of_a_larger_one():
    large, small = xdnn.accelerate(new_function()), xdnn.accelerate(new_function())
    x, y = rows(), rows(2100)
    assert faults(lambda: (large(x), small(y))) < 16


@pytest.mark.parametrize("how", ["clear_cache", "del"])
def test_the_memory_goes_back_to_the_system(how):
    step = xdnn.accelerate(wide)
    for _ in range(2):
        step(rows()).block_until_ready()
    jax.block_until_ready(jax.live_arrays())
    before = resident()
    if how == "del":
        del step
    else:
        step.clear_cache()
    assert POOL.kept_bytes() == 0
    assert before - resident() > 36 * MB


def test_a_smaller_function_does_not_hold_the_pages_of_one_that_is_gone():
    large, small = xdnn.accelerate(new_function()), xdnn.accelerate(new_function())
    large(rows())
    expected = small(rows(1280))
    del large
    assert POOL.kept_bytes() == 0
    np.testing.assert_array_equal(small(rows(1280)), expected)


def test_the_end_of_a_smaller_function_frees_nothing_that_a_larger_one_uses():
    large = xdnn.accelerate(new_function())
    large(rows())
    before = spare_addresses()
    xdnn.accelerate(new_function())(rows(1280))
    assert spare_addresses() == before != set()


def test_a_wrapper_that_is_written_anew_for_each_call_keeps_memory_until_the_function_goes():
    function, x = [new_function()], rows()
    assert faults(lambda: xdnn.accelerate(function[0])(x)) < 16
    function.clear()
    gc.collect()
    assert POOL.kept_bytes() == 0


def test_calls_that_are_not_waited_for_share_their_memory():
    step, x = xdnn.accelerate(new_function()), rows()
    expected = step(x)
    before = spare_addresses()
    results = [step(x * 2.0**i) for i in range(4)]
    assert spare_addresses() == before
    for i, result in enumerate(results):
        np.testing.assert_array_equal(result, expected * 2.0**i)


def test_threads_get_their_own_results():
    step = xdnn.accelerate(new_function())
    inputs = [rows(1280 + 64 * (i % 2)) * (i + 1) for i in range(16)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(step, inputs))
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result, step(x))
    assert POOL.kept_bytes() <= 1.25 * 22 * MB


def test_a_call_does_not_wait_for_that_of_another_thread():
    has_started, may_end = threading.Event(), threading.Event()

    def blocked(x):
        has_started.set()
        assert may_end.wait(60)
        return x

    first = xdnn.accelerate(lambda x: wide(jax.pure_callback(blocked, jax.typeof(x), x)))
    second, x = xdnn.accelerate(new_function()), rows()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        pending = thread.submit(first, x)
        assert has_started.wait(60)
        result = second(x)
        may_end.set()
        np.testing.assert_array_equal(pending.result(), result)


def test_a_failed_call_does_not_spoil_the_next():
    def checked(x):
        if np.isnan(x).any():
            raise ValueError("not a number")
        return x

    check = jax.jit(lambda x: jax.pure_callback(checked, jax.typeof(x), x))
    step, x = xdnn.accelerate(lambda x: wide(check(x))), rows()
    expected = step(x)
    for _ in range(2):
        # The argument is still being computed, so the error comes after the call has returned.
        with pytest.raises(Exception, match="not a number"):
            step(jax.jit(wide)(x * np.nan)).block_until_ready()
        np.testing.assert_array_equal(step(x), expected)


def test_deleting_all_live_arrays_does_not_spoil_the_next_call():
    step = xdnn.accelerate(new_function())
    expected = np.array(step(rows()))
    for array in jax.live_arrays():
        if array.dtype == np.uint8 and array.size >= MB:
            array.delete()
    np.testing.assert_array_equal(step(rows()), expected)


def test_results_are_committed_only_if_an_argument_is():
    step, x = xdnn.accelerate(new_function()), rows()
    committed = jax.device_put(x, jax.devices("cpu")[0])
    for argument in x, committed, committed, np.asarray(x), x:
        assert step(argument).committed == (argument is committed)
        assert POOL.kept_bytes() > 0


def test_options_keep_their_meaning():
    def function(x, unused, *, y):
        return wide(x), y + 1, jax.random.key(0), "text"

    step = xdnn.accelerate(
        function,
        donate_argnames=["x", "y"],
        compiler_options={"xla_cpu_enable_fast_min_max": False},
    )
    x, unused, y = rows(), jnp.ones(3), jnp.ones(5)
    unused.delete()
    address = y.unsafe_buffer_pointer()
    with jax.transfer_guard("disallow"):
        results = step(x, unused, y=y)
    assert POOL.kept_bytes() > 0
    assert x.is_deleted()
    assert results[1].unsafe_buffer_pointer() == address
    assert results[3] == "text"
    np.testing.assert_allclose(results[0], wide(rows()), rtol=1e-4, atol=1e-2)


def test_nnx_objects_are_updated(nnx):
    model = nnx.BatchNorm(4, momentum=0.0, rngs=nnx.Rngs(0))
    step = xdnn.accelerate(lambda model, x: wide(model(x)))
    for shift in 1.0, 2.0:
        step(model, rows() + shift)
        np.testing.assert_allclose(model.mean[...], rows().mean(0) + shift, rtol=1e-5)
    assert POOL.kept_bytes() > 0


def test_references_are_updated():
    count = jax.new_ref(jnp.zeros(()))

    def function(x):
        count[...] += 1
        return wide(x)

    step = xdnn.accelerate(function)
    for _ in range(2):
        step(rows())
    assert count[...] == 2


def test_a_program_that_names_a_device_keeps_nothing():
    step = xdnn.accelerate(lambda x: wide(jax.device_put(x, jax.devices("cpu")[0])))
    step(rows())
    assert POOL.kept_bytes() == 0


def test_transformations_see_no_spares():
    step, x = xdnn.accelerate(new_function()), rows()
    expected = step(x)
    before = spare_addresses()
    np.testing.assert_array_equal(jax.jit(lambda: step(x))(), expected)
    np.testing.assert_array_equal(jax.vjp(step, x)[0], expected)
    assert "spares" not in step.lower(x).as_text()
    assert spare_addresses() == before
