"""A whole case from one seed: a layer under random transformations, with its arguments."""

import dataclasses
import random

import jax
import numpy as np

import jax_xpu_dnn as xdnn
from tests.fuzz.estimates import Estimate
from tests.fuzz.layers import Layer
from tests.fuzz.leaves import Leaves
from tests.harness import F64


def _stacked(estimates, axis=0):
    radii = [np.broadcast_to(x.radius, x.value.shape) for x in estimates]
    return Estimate(np.stack([x.value for x in estimates], axis), np.stack(radii, axis))


@dataclasses.dataclass
class Mapped:
    """`jax.vmap` of a function over the `axes` of some leaves."""

    inner: object
    axes: dict
    count: int

    def __call__(self, arrays):
        mapped = {name: arrays[name] for name in self.axes}
        return jax.vmap(lambda own: self.inner(arrays | own), (self.axes,))(mapped)

    def __str__(self):
        return f"vmap over {self.axes} of {self.inner}"

    def _example(self, arrays, i):
        return {k: x.take(i, self.axes[k]) if k in self.axes else x for k, x in arrays.items()}

    def value(self, arrays):
        examples = [self.inner.value(self._example(arrays, i)) for i in range(self.count)]
        return {
            name: (_stacked([example[name][0] for example in examples]), dtype)
            for name, (_, dtype) in examples[0].items()
        }

    def tangent(self, arrays, dots):
        pairs = [(self._example(arrays, i), self._example(dots, i)) for i in range(self.count)]
        return _stacked([self.inner.tangent(*pair) for pair in pairs])

    def gradients(self, arrays, cotangent, names):
        examples = [
            self.inner.gradients(self._example(arrays, i), cotangent[i], names)
            for i in range(self.count)
        ]

        def merged(name):
            parts = [example[name] for example in examples]
            if name in self.axes:
                return _stacked(parts, self.axes[name])
            if name == "a" and "b" not in self.axes:
                # With neither factor mapped, `a` is broadcast: its gradients add in its own type.
                dtype, total = arrays[name].dtype, Estimate(0.0)
                for part in parts:
                    total = (total + part.rounded(dtype)).rounded(dtype)
                return total
            return sum(parts[1:], parts[0])

        return {name: merged(name) for name in names}


@dataclasses.dataclass
class Derivative:
    """The result, with its gradients for the leaves `names` or its tangent along them."""

    inner: object
    names: list
    reverse: bool

    def __call__(self, arrays):
        def function(own):
            return self.inner(arrays | own)["y"]

        primals = {name: arrays[name] for name in self.names}
        if self.reverse:
            y, pullback = jax.vjp(function, primals)
            return {"y": y} | pullback(arrays["cotangent"])[0]
        y, dot = jax.jvp(function, (primals,), (self._dots(arrays),))
        return {"y": y, "tangent": dot}

    def __str__(self):
        return f"{'vjp' if self.reverse else 'jvp'} for {self.names} of {self.inner}"

    def _dots(self, arrays):
        return {name: arrays[f"d({name})"] for name in self.names}

    def value(self, arrays):
        results = self.inner.value(arrays)
        if self.reverse:
            gradients = self.inner.gradients(arrays, arrays["cotangent"], self.names)
            return results | {name: (x, arrays[name].dtype) for name, x in gradients.items()}
        tangent = self.inner.tangent(arrays, self._dots(arrays))
        return results | {"tangent": (tangent, results["y"][1])}


def _mapped(leaves, function):
    rng, count = leaves.rng, leaves.rng.choice([1, 2, 2, 3])
    names = [name for name in leaves.arrays if rng.random() < (0.5 if len(name) == 1 else 0.2)]
    axes = {}
    for name in names or [rng.choice([*leaves.arrays])]:
        axes[name] = 0 if rng.random() < 0.85 else rng.randint(0, leaves.arrays[name].ndim)
        leaves.stack(name, count, axes[name])
    return Mapped(function, axes, count)


def _differentiated(leaves, function, layer, shape, *, reverse):
    variables = layer.variables(leaves.arrays)
    names = [x for x in variables if leaves.rng.random() < (0.8 if len(x) == 1 else 0.4)]
    names = names or variables[:1]
    if reverse:
        leaves.numbers("cotangent", shape, layer.dtype)
    else:
        for name in names:
            leaves.add(f"d({name})", leaves.makers[name])
    return Derivative(function, names, reverse)


# Innermost first, with how often each is drawn. Most cases are plain because they are the cheapest.
_TRANSFORMATIONS = {
    (): 1000,
    ("vmap",): 110,
    ("vmap", "vmap"): 15,
    ("vjp",): 65,
    ("jvp",): 25,
    ("vmap", "vjp"): 15,
    ("vjp", "vmap"): 12,
    ("vmap", "jvp"): 4,
    ("jvp", "vmap"): 4,
    ("eager",): 10,
    ("vmap", "eager"): 2,
    ("accelerate",): 25,
    ("vjp", "accelerate"): 10,
    ("vmap", "accelerate"): 3,
}


class Program:
    """The case of a seed: `function(arguments)` must give what `expected()` estimates."""

    def __init__(self, seed):
        rng = random.Random(seed)
        (self.transformations,) = rng.choices([*_TRANSFORMATIONS], [*_TRANSFORMATIONS.values()])
        differentiable = bool({"vjp", "jvp"} & {*self.transformations})
        leaves = Leaves(rng, coarse=not differentiable and rng.random() < 0.5)
        stock = "accelerate" in self.transformations and rng.random() < 0.8
        self.seed, self.layer = seed, Layer(leaves, differentiable=differentiable, stock=stock)
        self._function, shape = self.layer, self.layer.shape
        for name in self.transformations:
            if name == "vmap":
                self._function = _mapped(leaves, self._function)
                shape = (self._function.count, *shape)
                if name == self.transformations[0]:
                    self.layer.mapped_first = {*self._function.axes}
            elif name in ("vjp", "jvp"):
                self._function = _differentiated(
                    leaves, self._function, self.layer, shape, reverse=name == "vjp"
                )
        self._arrays = leaves.arrays
        self.needs_x64 = F64 in self.layer.types
        # Zero points and keys are mostly constants, which spares XLA a kernel for each.
        folded = ("zero_point", "key") if rng.random() < 0.85 else ()
        self.fast_math = rng.random() < 0.75  # It changes few layers.
        self.arguments = {k: x for k, x in self._arrays.items() if not k.endswith(folded)}

    def function(self, arguments):
        def run(arguments):
            return self._function(self._arrays | arguments)

        with xdnn.fast_math(self.fast_math):
            return (xdnn.accelerate(run) if "accelerate" in self.transformations else run)(
                arguments
            )

    def expected(self):
        """An estimate and a type for each result."""
        with np.errstate(all="ignore"):
            return self._function.value(self._arrays)

    def __str__(self):
        arrays = ", ".join(f"{k}: {x.dtype}{list(x.shape)}" for k, x in self._arrays.items())
        how = "+".join(self.transformations) or "jit"
        return f"{how}{' under fast_math' * self.fast_math}: {self._function}; {arrays}"
