"""Every public contraction, drawn at random, with its definition in NumPy.

Each is one face of a form in three arrays: any two give the third. So the definition of an
operation is that of both its gradients too.
"""

import dataclasses
import functools
import math

import numpy as np
from jax import lax

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.fuzz import geometries

A, B, RESULT = range(3)


def _numbered(shape):
    return np.arange(math.prod(shape)).reshape(shape)


class View:
    """How an array of `shape` gives a canonical one: `arrange` moves, repeats or spaces it out."""

    def __init__(self, shape, arrange=lambda index: index):
        self.shape = tuple(shape)
        self._index = arrange(_numbered(shape) + 1)  # 0 stands for a hole.

    def gather(self, array):
        return np.append(0.0, array)[self._index]

    def scatter(self, canonical):
        """The transpose of `gather`."""
        index, values = np.broadcast_arrays(self._index, canonical)
        sums = np.bincount(index.ravel(), values.ravel(), math.prod(self.shape) + 1)
        return sums[1:].reshape(self.shape)


@dataclasses.dataclass
class Operation:
    """`xdnn.<name>(a, b, *extra, **options)`. Each triple is in the order a, b, result."""

    name: str
    options: dict
    views: tuple
    faces: tuple  # Each gives its canonical array from the two others, in order.
    multiply_adds: int
    extra: tuple = ()
    # If it takes the fused arguments: for a and b, the count of separate sums along each axis.
    sums: tuple | None = None
    channel_axis: int = -1

    @property
    def shapes(self):
        return [view.shape for view in self.views]

    @property
    def is_drop_in(self):
        return hasattr(lax, self.name)

    def __call__(self, a, b, *, module=xdnn, **more):
        result = getattr(module, self.name)(a, b, *self.extra, **self.options, **more)
        return result[0] if self.name.endswith("weights") else result

    def __str__(self):
        arguments = [
            *self.shapes[:2],
            *self.extra,
            *(f"{k}={v!r}" for k, v in self.options.items()),
        ]
        return f"{self.name}({', '.join(map(str, arguments))})"

    def contract(self, arrays):
        """The array that is missing from a dictionary of the two others."""
        (wanted,) = {A, B, RESULT} - {*arrays}
        given = [self.views[role].gather(arrays[role]) for role in sorted(arrays)]
        return self.views[wanted].scatter(self.faces[wanted](*given))

    def terms(self, role):
        """The length of the sums that give an array."""
        return self.multiply_adds // max(math.prod(self.shapes[role]), 1)


def _convolution_form(case, roles, views):
    """`roles` names a, b and the result among "x", "w" and "y", the order of `views`."""
    passes = {
        "y": lambda x, w: oracle.convolution(x, w, **case.geometry),
        "x": lambda y, w: oracle.backward_data(y, w, case.x, **case.geometry),
        "w": lambda y, x: oracle.backward_weights(y, x, case.w, **case.geometry),
    }

    def face(wanted, *given):
        return passes[wanted](**dict(zip(roles.replace(wanted, ""), given, strict=True)))

    return {
        "views": tuple(views["xwy".index(role)] for role in roles),
        "faces": tuple(functools.partial(face, role) for role in roles),
        "multiply_adds": math.prod(case.y) * math.prod(case.w[:-1]),
    }


def _stored(shape, order, arrange=lambda index: index):
    """The view of an array of `shape` that the caller holds transposed by `order`."""
    return View([shape[axis] for axis in order], lambda x: arrange(x.transpose(np.argsort(order))))


_ROLES = {
    "convolution": "xwy",
    "convolution_backward_data": "ywx",
    "convolution_backward_weights": "yxw",
    "deconvolution": "ywx",
    "deconvolution_backward_data": "xwy",
    "deconvolution_backward_weights": "xyw",
}


def _convolution(rng, name):
    case, roles, transposed = geometries.draw(rng), _ROLES[name], name.startswith("de")
    same = rng.random() < 0.1 and max(case.stride, default=1) < 9
    case = geometries.with_same_padding(case, whole_strides=transposed) if same else case
    case.layout = "channels_first" if rng.random() < 0.06 else "channels_last"
    options = case.transposed_options if transposed else case.options
    if same:
        options = case.options | {"padding": "SAME"}
    elif transposed and rng.random() < 0.2:
        more = rng.randint(1, 4)
        options["padding"] = tuple((low, high + more) for low, high in case.padding)
        options["output_padding"] = tuple(n + more for n in options["output_padding"])

    rank, first = len(case.kernel), case.layout == "channels_first"
    maps = (0, rank + 1, *range(1, rank + 1)) if first else range(rank + 2)
    weights = (rank + 1, rank, *range(rank)) if first else range(rank + 2)
    views = _stored(case.x, maps), _stored(case.w, weights), _stored(case.y, maps)
    form = _convolution_form(case, roles, views)
    if "backward" in name:
        return Operation(name, options, **form, extra=(form["views"][RESULT].shape,))
    x_sums = (case.x[0], *[1] * rank, case.groups)
    w_sums = (*[1] * rank, *((case.w[-2], case.groups) if transposed else (1, case.features)))
    sums = [x_sums[axis] for axis in maps], [w_sums[axis] for axis in weights]
    return Operation(name, options, **form, sums=sums, channel_axis=1 if first else -1)


def _lax_convolution(rng, name):
    transposed = name == "conv_transpose"
    case = geometries.draw(rng, for_lax=True, unit_stride=transposed)
    (batch, *lengths, channels), groups, rank = case.x, case.groups, len(case.kernel)
    holes = [rng.choice([1, 2, 2, 3]) for _ in lengths]
    holes = holes if transposed or rng.random() < 0.2 else [1] * rank
    axes = list(zip(lengths, holes, case.padding, strict=True))
    padding = [(low, high + (n - 1) % step) for n, step, (low, high) in axes]
    by_batch = not transposed and groups > 1 and rng.random() < 0.2
    flipped = transposed and rng.random() < 0.5

    def images(index):
        if by_batch:
            index = np.concatenate(np.split(index, groups), axis=-1)
        spaced = np.zeros(case.x, int)
        spaced[(slice(None), *(slice(None, None, step) for step in holes))] = index
        return spaced

    def weights(index):
        parts = np.split(np.flip(index, range(rank)), groups, axis=-1)
        return np.concatenate([part.swapaxes(-1, -2) for part in parts], axis=-1)

    x = [batch, *(-(-n // step) for n, step, _ in axes), channels]
    x = [batch * groups, *x[1:-1], channels // groups] if by_batch else x
    w = (*case.kernel, case.features // groups, channels) if flipped else case.w
    orders = [list(range(rank + 2)) for _ in range(3)]
    for order in orders * (rng.random() < 0.15):
        rng.shuffle(order)
    maps = (0, rank + 1, *range(1, rank + 1))
    specs = zip(orders, (maps, (rank + 1, rank, *range(rank)), maps), strict=True)
    numbers = lax.ConvDimensionNumbers(*(tuple(map(order.index, spec)) for order, spec in specs))
    options = {"rhs_dilation": case.dilation, "dimension_numbers": numbers}
    if groups > 1:
        options["batch_group_count" if by_batch else "feature_group_count"] = groups
    if transposed:
        options |= {"strides": holes, "padding": padding, "transpose_kernel": flipped}
    else:
        options |= {"window_strides": case.stride, "padding": padding, "lhs_dilation": holes}
    views = (
        _stored(x, orders[0], images),
        _stored(w, orders[1], weights) if flipped else _stored(w, orders[1]),
        _stored(case.y, orders[2]),
    )
    return Operation(name, options, **_convolution_form(case, "xwy", views))


def _product_form(batch, rows, depth, columns, views):
    return {
        "views": views,
        "faces": (lambda b, y: y @ b.mT, lambda a, y: a.mT @ y, np.matmul),
        "multiply_adds": math.prod((*batch, rows, depth, columns)),
    }


def _sizes(rng, counts, largest):
    """Lists of `counts` sizes: of the batch, the rows, the depth and the columns."""
    while True:
        sizes = [
            [geometries.size(rng, top) * (rng.random() > 0.008) for _ in range(count)]
            for count, top in zip(counts, largest, strict=True)
        ]
        batch, rows, depth, columns = map(math.prod, sizes)
        elements = batch * max(rows * depth, depth * columns, rows * columns)
        if elements <= 2 * geometries.MOST_ELEMENTS:
            return sizes


def _matmul(rng, name):
    counts = rng.choice([0, 0, 0, 1, 1, 2, 3, 6]), rng.random() > 0.08, 1, rng.random() > 0.08
    batch, rows, depth, columns = _sizes(rng, counts, (4, 600, 4200, 1100))
    batch = batch if rows or columns else []
    m, k, n = map(math.prod, (rows, depth, columns))
    shared = [rng.choice("ab..") if rows and columns else "b" if rows else "a" for _ in batch]

    def factor(side, own, canonical):
        shape = [1 if by == side else size for by, size in zip(shared, batch, strict=True)]
        transpose = rng.random() < 0.35
        stored = shape + (canonical[::-1] if transpose else canonical) if own else [k]
        while len(stored) > 2 and stored[0] == 1 and side == "b" and rows:
            stored = stored[1:]
        sums = list(stored)
        sums[-2 if own and transpose == (side == "a") else -1] = 1

        def arrange(index):
            index = index.mT if transpose and own else index
            return np.broadcast_to(index.reshape(shape + canonical), batch + canonical)

        return View(stored, arrange), sums, transpose

    (a, a_sums, a_t), (b, b_sums, b_t) = factor("a", rows, [m, k]), factor("b", columns, [k, n])
    result = View(batch + rows + columns, lambda index: index.reshape(*batch, m, n))
    form = _product_form(batch, m, k, n, (a, b, result))
    return Operation(name, {"transpose_a": a_t, "transpose_b": b_t}, **form, sums=(a_sums, b_sums))


def _inner_product(rng, name):
    count = rng.randint(1, 4)
    _, (rows,), depth, (columns,) = _sizes(rng, (0, 1, count, 1), (0, 70, 2000 // count**4, 300))
    k, first = math.prod(depth), rng.random() < 0.5
    order = (count, *range(count)) if first else range(count + 1)
    views = (
        View((rows, *depth), lambda index: index.reshape(rows, k)),
        _stored((*depth, columns), order, lambda index: index.reshape(k, columns)),
        View((rows, columns)),
    )
    sums = [rows] + [1] * count, [columns if axis == count else 1 for axis in order]
    options = {"layout": "channels_first" if first else "channels_last"}
    return Operation(name, options, **_product_form((), rows, k, columns, views), sums=sums)


def _dot_general(rng, name):
    counts = [rng.choice([0, 1, 1, 2]) for _ in range(4)]
    batch, rows, depth, columns = _sizes(rng, counts, (9, 70, 130, 70))
    g, m, k, n = map(math.prod, (batch, rows, depth, columns))

    def factor(free, canonical):
        """The free axes keep their order, and the others go anywhere."""
        places = list(range(len(batch + depth + free)))
        rng.shuffle(places)
        shared, summed = places[: len(batch)], places[len(batch) : len(batch + depth)]
        order = np.argsort(shared + summed + sorted(places[len(batch + depth) :]))
        return _stored(batch + depth + free, order, canonical), summed, shared

    a, *a_axes = factor(rows, lambda index: index.reshape(g, k, m).mT)
    b, *b_axes = factor(columns, lambda index: index.reshape(g, k, n))
    views = a, b, View(batch + rows + columns, lambda index: index.reshape(g, m, n))
    options = {"dimension_numbers": tuple(zip(a_axes, b_axes, strict=True))}
    return Operation(name, options, **_product_form((g,), m, k, n, views))


# How each is drawn, and how often.
_OPERATIONS = {
    "convolution": (_convolution, 30),
    "deconvolution": (_convolution, 15),
    "convolution_backward_data": (_convolution, 5),
    "convolution_backward_weights": (_convolution, 14),
    "deconvolution_backward_data": (_convolution, 2),
    "deconvolution_backward_weights": (_convolution, 3),
    "conv_general_dilated": (_lax_convolution, 5),
    "conv_transpose": (_lax_convolution, 2),
    "matmul": (_matmul, 17),
    "inner_product": (_inner_product, 3),
    "dot_general": (_dot_general, 4),
}


def draw(rng):
    (name,) = rng.choices([*_OPERATIONS], [weight for _, weight in _OPERATIONS.values()])
    return _OPERATIONS[name][0](rng, name)
