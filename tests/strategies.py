"""Convolution geometries for Hypothesis to draw."""

from hypothesis import strategies as st

from tests.cases import Case


@st.composite
def _axis(draw, longest):
    kernel = draw(st.sampled_from([3, 1, 2, 3, 4, 5]))
    stride, dilation = (draw(st.sampled_from([1, 1, 2, 3])) for _ in range(2))
    size = draw(st.integers(1, longest))
    low, high = (draw(st.integers(-2, kernel + 1)) for _ in range(2))
    high = max(high, dilation * (kernel - 1) + 1 - size - low)
    return size, kernel, stride, (low, high), dilation


@st.composite
def cases(draw):
    rank = draw(st.sampled_from([2, 1, 2, 3]))
    axes = [draw(_axis({1: 70, 2: 19, 3: 7}[rank])) for _ in range(rank)]
    size, kernel, stride, padding, dilation = zip(*axes, strict=True)
    dense = st.tuples(st.just(1), st.integers(1, 70), st.integers(1, 70))
    grouped = st.tuples(st.integers(2, 5), st.integers(1, 12), st.integers(1, 12))
    depthwise = st.tuples(st.integers(2, 40), st.just(1), st.sampled_from([1, 1, 2, 3]))
    groups, channels, features = draw(dense | grouped | depthwise)
    x = (draw(st.integers(1, 3)), *size, groups * channels)
    layout = draw(st.sampled_from(["channels_last", "channels_first"]))
    return Case(x, groups * features, kernel, stride, padding, dilation, groups, layout)
