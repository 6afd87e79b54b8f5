"""A few random programs, and that a fault would be noticed. `make fuzz` runs many more of both."""

import jax
import pytest

from jax_xpu_dnn.transform.passes import contractions
from tests.fuzz.whole import checks, frozen, planted_faults
from tests.harness import Backend

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="needs a processor: the bounds were set on one"
)


@pytest.mark.parametrize(("seed", "name"), [(15, "native"), (17, "native"), (21, "auto")])
def test_seeded_programs(seed, name):
    outcome = checks.SUITE.check([seed], Backend(name))
    assert not outcome.failures, "\n".join(outcome.failures)


@pytest.mark.slow
def test_overlapping_windows_agree_on_near_ties():
    """This program pools rows that differ in their last bits, after a norm that XLA repeats."""
    outcome = checks.SUITE.check([362], Backend("native"))
    assert outcome.counts["blocks", "extreme_pool"]
    assert not outcome.failures, "\n".join(outcome.failures)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "name"), [(0, "native"), (9, "auto")])
def test_seeded_frozen_programs(seed, name):
    outcome = frozen.SUITE.check([seed], Backend(name))
    assert not outcome.failures, "\n".join(outcome.failures)
    assert outcome.counts["calls", "packed matmul"] + outcome.counts["calls", "packed convolution"]


def test_noise_in_the_last_bit_is_found_and_can_be_repeated(monkeypatch):
    fault = planted_faults.noise_from_other_windows, contractions, "_with_type", ["exact blocks"]
    seed, report = planted_faults.first_failure(monkeypatch, *fault)
    assert report.endswith(
        f"python -m tests.fuzz --whole --seed {seed} --cases 1 --backends native"
    )
