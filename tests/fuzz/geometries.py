"""Random sizes and convolution geometries. `rng` is always a `random.Random`."""

import dataclasses
import math

from tests.cases import Case

MOST_ELEMENTS = 60_000
MOST_MULTIPLY_ADDS = 12_000_000

_WIDTHS = (2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)


def size(rng, largest):
    """At or beside the width of a vector, a tile or a block; else any size, mostly a small one."""
    if largest > 2 and rng.random() < 0.5:
        width = rng.choice([width for width in _WIDTHS if width < largest])
        return width + rng.choice([-1, 0, 0, 1])
    return int((largest + 1) ** rng.random())


def _channels(rng):
    """The number of groups, and the channels and features of each."""
    narrow = rng.choice([2, 4, 8, 16, 32])
    return rng.choice(
        [
            (1, size(rng, 130), size(rng, 130)),
            (1, size(rng, 70), size(rng, 70)),
            (1, rng.randint(1, 4), size(rng, 130)),
            (1, size(rng, 130), rng.randint(1, 4)),
            (rng.randint(2, 5), size(rng, 40), size(rng, 40)),
            (1 + size(rng, 128 // narrow), narrow, narrow),
            (1 + size(rng, 130), 1, 1),
            (8 * rng.randint(1, 12), 1, 1),
            (1 + size(rng, 40), 1, rng.randint(2, 5)),
        ]
    )


def _axis(rng, longest, kernel, stride, dilation):
    length = size(rng, longest)
    extent = dilation * (kernel - 1) + 1
    low, high = (rng.randint(-3, extent + 2) for _ in range(2))
    if rng.random() < 0.5:
        low, high = rng.choice([(0, 0), (extent // 2, extent // 2), (extent - 1, 0)])
    return length, kernel, stride, (low, max(high, extent - length - low)), dilation


def _irregular(rng):
    rank = rng.choice([0, 1, 1, 1, 2, 2, 2, 2, 3, 3])
    kernels = [1, 2, 3, 3, 4, 5, 7] + [9, 16, 31, 33] * (rank == 1)
    steps = [1, 1, 1, 1, 2, 2, 3, 5]
    longest = (1, 300, 34, 10)[rank]
    axes = [
        _axis(rng, longest, rng.choice(kernels), rng.choice(steps), rng.choice(steps))
        for _ in range(rank)
    ]
    return size(rng, 6 if rank else 70), axes, _channels(rng)


def _usual(rng):
    """The layers of real networks, which have the most specialised kernels."""
    rank = rng.choice([1, 2, 2, 2, 3])
    kernel = rng.choice([1, 2, 3, 3, 3, 4, 5, 7] + [4, 15, 31] * (rank == 1))
    stride, longest = rng.choice([1, 1, 2]), (600, 40, 10)[rank - 1]
    padding = ((kernel - 1) // 2, kernel // 2)
    axes = [(rng.randint(1, longest), kernel, stride, padding, 1) for _ in range(rank)]
    return size(rng, 4), axes, _channels(rng)


def _winograd(rng):
    rank = rng.choice([1, 2, 2, 2, 2, 3])
    axes = []
    for _ in range(rank):
        kernel, dilation = rng.choice([3] * 8 + [1, 2]), rng.choice([1] * 8 + [2, 3])
        _, *others = _axis(rng, 1, kernel, 1, dilation)
        axes.append((rng.randint(3, (200, 20, 8)[rank - 1]), *others))
    widest = 200 if rank == 1 else 80
    channels = rng.choice([1, 1, 1, 2]), rng.randint(24, widest), rng.randint(24, widest)
    return size(rng, 8), axes, channels


def _deep(rng):
    """Enough channels or pixels that sums and weights are cut into blocks."""
    axes = [_axis(rng, 9, rng.choice([1, 1, 3]), rng.choice([1, 1, 2]), 1) for _ in range(2)]
    many, few = rng.randint(200, 2100), size(rng, 70)
    batch, *channels = rng.choice([(1, many, few), (1, few, many), (many, size(rng, 9), few)])
    return batch, axes, (1, *channels)


def _sparse(rng):
    """One axis whose padding is far larger than any array."""
    far, kernel = rng.choice([100, 50_000, 2**32]) + rng.randint(-1, 1), rng.randint(1, 3)
    stride, dilation = rng.choice([(far, 1), (1, far), (far, far)])
    low = far * rng.randint(0, kernel - 1 if stride == 1 else 2) + rng.randint(-1, 1)
    high = dilation * (kernel - 1) - low + stride * rng.randint(0, 2)
    axes = [(size(rng, 9), kernel, stride, (low, high), dilation)]
    axes += [_axis(rng, 9, 3, rng.randint(1, 2), 1) for _ in range(rng.randint(0, 1))]
    rng.shuffle(axes)
    return size(rng, 3), axes, _channels(rng)


def _empty(rng):
    batch, axes, (groups, *channels) = _irregular(rng)
    sizes = [batch, *channels]
    sizes[rng.randrange(3)] = 0
    return sizes[0], axes, (groups, *sizes[1:])


_FAMILIES = {_irregular: 45, _usual: 25, _winograd: 16, _deep: 8, _sparse: 3, _empty: 3}


def _is_affordable(case):
    multiply_adds = math.prod(case.y) * math.prod(case.w[:-1])
    largest = max(map(math.prod, (case.x, case.w, case.y)))
    return largest <= MOST_ELEMENTS and multiply_adds <= MOST_MULTIPLY_ADDS


def draw(rng, *, for_lax=False, unit_stride=False):
    """A geometry; `for_lax`, one that lax accepts too."""
    families = [f for f in _FAMILIES if not (for_lax and f in (_sparse, _empty))]
    (family,) = rng.choices(families, [_FAMILIES[f] for f in families])
    while True:
        batch, axes, (groups, channels, features) = family(rng)
        lengths, *geometry = zip(*axes, strict=True) if axes else [()] * 5
        case = Case((batch, *lengths, groups * channels), groups * features, *geometry, groups)
        case = dataclasses.replace(case, stride=1) if unit_stride else case
        if _is_affordable(case):
            return case


def with_same_padding(case, *, whole_strides):
    """The geometry that "SAME" stands for. A deconvolution's has a length of `whole_strides`."""
    lengths, padding = [], []
    for n, k, s, d in zip(case.x[1:-1], case.kernel, case.stride, case.dilation, strict=True):
        outputs = -(-n // s)
        lengths.append(outputs * s if whole_strides else n)
        total = max((outputs - 1) * s + d * (k - 1) + 1 - lengths[-1], 0)
        padding.append((total // 2, total - total // 2))
    return dataclasses.replace(case, x=(case.x[0], *lengths, case.x[-1]), padding=tuple(padding))
