"""`profile` finds every instruction's row. No test depends on how long anything takes."""

import html.parser

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.compat import Event
from jax_xpu_dnn.profiling import timeline
from jax_xpu_dnn.transform.memory.pool import POOL
from tests.transform.checks import random

X, W = random((64, 128), (128, 128))
FLOPS = 2 * 64 * 128 * 128
HOSTILE = '<script>"$a$" & b'


@pytest.fixture(autouse=True)
def on_the_cpu():
    with xdnn.use_backend("native"), jax.default_device(jax.devices("cpu")[0]):
        yield


def network(w, x):
    with jax.named_scope(HOSTILE):
        x = x @ w
    x = jax.nn.relu(x)
    with jax.named_scope("sort"):
        x = jnp.sort(x)
    with jax.named_scope("loop"):
        x = lax.fori_loop(0, 3, lambda _, x: x @ w, x)
    with jax.named_scope("branch"):
        return lax.cond(jnp.isnan(x[0, 0]), lambda: x @ w.T, lambda: x)


@pytest.fixture(scope="module")
def profile():
    with xdnn.use_backend("native"), jax.default_device(jax.devices("cpu")[0]):
        return xdnn.profile(network, stock=True, runs=2)(np.asarray(W), np.asarray(X))


def test_rows(profile):
    first, loop, branch = (row for row in profile if row.op == "matmul")
    assert (first.layer, first.backend, first.calls, first.flops) == (HOSTILE, "native", 1, FLOPS)
    assert first.kernel.endswith(" + relu")
    assert first.bytes == 2 * X.nbytes + W.nbytes
    assert first.flops_per_second == FLOPS / first.seconds
    assert (loop.layer, loop.calls, loop.flops) == ("loop", 3, 3 * FLOPS)
    assert loop.bytes == 3 * first.bytes
    assert (branch.layer, branch.calls, branch.seconds, branch.flops) == ("branch", 0, 0, 0)
    (sort,) = (row for row in profile if row.layer == "sort")
    assert (sort.op, sort.backend, "sort" in sort.kernel) == ("other", "xla", True)
    assert profile.index(first) < profile.index(sort) < profile.index(loop)
    assert min(first.seconds, sort.seconds, loop.seconds, profile.seconds) > 0


def test_layers_beside_stock_jax(profile):
    layers = {row.layer: row for row in profile.layers}
    assert min(layers[name].stock_seconds for name in (HOSTILE, "sort", "loop")) > 0
    assert layers["loop"].flops == 3 * FLOPS
    total = sum(row.seconds for row in profile)
    assert sum(row.seconds for row in layers.values()) == pytest.approx(total)
    assert profile.stock_seconds > 0


def test_as_text_and_in_a_notebook(profile):
    headings = [line.split() for line in str(profile).splitlines() if line.startswith("layer ")]
    assert headings == [
        ["layer", "op", "ms", "FLOP/s", "bytes", "calls", "shapes", "kernel"],
        ["layer", "ms", "FLOP/s", "bytes", "stock", "ms", "speed-up"],
    ]
    parser, tags, texts = html.parser.HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page := profile._repr_html_())
    assert "script" not in tags
    assert "".join(texts).count(HOSTILE) == 2
    assert page.count("linear-gradient") == len(profile) + 2 * len(profile.layers)
    assert "100.0%" in page


def test_the_products_that_xla_runs_have_their_own_rows():
    gradient = jax.grad(lambda w, x: jnp.sin(x @ w).sum(), (0, 1))
    with xdnn.use_backend("auto"):
        profile = xdnn.profile(gradient, runs=1)(W, X.reshape(2, 32, 128))
    products = [(x.layer, x.backend, x.calls, x.flops) for x in profile if x.op == "matmul"]
    assert products == [("w", "xla", 1, FLOPS)] * 3
    assert (profile.stock_seconds, profile.layers[0].stock_seconds) == (None, None)
    assert "stock" not in str(profile).lower()


def test_a_frozen_function_and_a_loaded_one(tmp_path):
    frozen = xdnn.freeze(
        lambda weights, x: x @ (weights["dense"]["kernel"]), {"dense": {"kernel": W}}
    )
    profile = xdnn.profile(frozen, stock=True, runs=1)(X)
    (row,) = (row for row in profile if row.op == "matmul")
    assert (row.layer, row.flops, "packed" in row.kernel) == ("dense", FLOPS, True)
    assert profile.layers[0].stock_seconds > 0
    frozen.save(tmp_path / "model", X)
    loaded = xdnn.profile(xdnn.load(tmp_path / "model"), runs=1)(X)
    assert [(row.op, row.calls) for row in loaded if row.backend == "native"] == [("matmul", 1)]


def test_nothing_is_donated_or_changed(
    nnx,
):
    def step(norm, x, times):
        return norm(x @ W) * len(times)

    norm, x = nnx.BatchNorm(128, rngs=nnx.Rngs(0)), X + 1
    accelerated = xdnn.accelerate(step, donate_argnums=(0, 1), static_argnames="times")
    profile = xdnn.profile(accelerated, stock=True, runs=1)(norm, x, times=(1, 2))
    assert [row.op for row in profile if row.backend == "native"] == ["matmul", "batch_norm"]
    assert not x.is_deleted()
    np.testing.assert_array_equal(norm.mean[...], 0)


def test_a_large_program_runs_with_kept_memory_and_gives_it_back(monkeypatch):
    take, taken = POOL.take, []
    monkeypatch.setattr(POOL, "take", lambda *args: taken.append(None) or take(*args))
    before, w = POOL._plans(), jnp.ones((4, 4096))
    profile = xdnn.profile(lambda x, w: (x @ w) @ w.T, runs=1)(jnp.ones((2560, 4)), w)
    assert [row.calls for row in profile if row.op == "matmul"] == [1, 1]
    assert len(taken) == 4
    assert not any("spares" in row.kernel for row in profile)
    assert set(POOL._plans()) <= set(before)


def test_mistakes():
    with pytest.raises(ValueError, match="runs"):
        xdnn.profile(network, runs=0)
    with pytest.raises(TypeError, match="needs arrays"):
        xdnn.profile(network)(W, jax.ShapeDtypeStruct(X.shape, X.dtype))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(xdnn.profile(network))(W, X)


def test_time_is_shared_and_none_counts_twice():
    events = [
        Event("loop", 0, 0, 30, 100),
        Event("alone", 0, 2, 12, 12),
        Event("long", 0, 12, 32, 32),
        Event("beside", 0, 22, 32, 32),
        Event("hands over", 0, 32, 34, 99),  # Its end is recorded only after that of the next.
        Event("next", 0, 90, 99, 99),
    ]
    assert timeline.shares(events, {"loop"}) == [2 + 1, 10, 10 + 5, 5, 2 + 56, 9]


def test_our_calls_have_their_operation_and_layer_in_xla():
    text = xdnn.accelerate(network).lower(W, X).compile().as_text()
    calls = [x.split() for x in text.splitlines() if "custom_call_target" in x]
    assert [words[words.index("=") - 1].split(".")[0] for words in calls] == [
        "%jax_xpu_dnn_matmul"
    ] * 3
    assert "script" in " ".join(calls[-1])
