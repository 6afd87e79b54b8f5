"""An operation with random types and all that is fused into it: its value and its derivatives."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.fuzz import chains, operations
from tests.fuzz.estimates import Estimate, finite, summed, through, unit
from tests.fuzz.leaves import is_float, power_of_two, spread
from tests.fuzz.operations import RESULT, A, B
from tests.harness import BF16, F16, F32, F64, I8, I32, U8


def _types(rng, operation, *, differentiable, only_f32):
    floats, integers = [F32, F32, BF16, BF16, F16], [I8, U8]
    pairs = {(F32, F32): 36, (BF16, BF16): 18, (F16, F16): 7, (F64, F64): 4}
    if not operation.is_drop_in:
        pairs |= {tuple(rng.sample([F32, BF16, F16, F32, BF16, F64], 2)): 5}
    if operation.sums:
        pairs |= {(rng.choice(floats), rng.choice(integers)): 10}
        pairs |= {(rng.choice(integers), rng.choice(floats)): 2}
    if not differentiable and (operation.sums or operation.is_drop_in):
        first = rng.choice(integers)
        pairs |= {(first, first if operation.is_drop_in else rng.choice([I8, I8, U8])): 28}
    return (F32, F32) if only_f32 else rng.choices([*pairs], [*pairs.values()])[0]


class Layer:
    """Called on a dictionary of arrays, it gives `{"y": result}`; `value` estimates that.

    With `stock`, a drop-in becomes lax's own function, followed by post-ops in plain JAX.
    """

    def __init__(self, leaves, *, differentiable, stock):
        rng = leaves.rng
        self.operation = operation = operations.draw(rng)
        while stock and (not operation.is_drop_in or _has_own_argument(operation)):
            self.operation = operation = operations.draw(rng)
        self.stock, self.coarse, self.shape = stock, leaves.coarse, operation.shapes[RESULT]
        self.types = _types(rng, operation, differentiable=differentiable, only_f32=stock)
        self.real_type = F64 if F64 in self.types else F32
        self.options = {"precision": "highest"} if rng.random() < 0.1 else {}
        self.links, self.bias, self.requantizes = [], None, False
        self.mapped_first = set()  # The leaves that `vmap` maps before a derivative is taken.
        # What the implementation may add to the error: see `allow`.
        self._noise, self._tile_error = unit(self.real_type), 0

        # A non-finite weight that meets padding has no specified result, so only x is spoiled.
        x = B if operation.name == "convolution_backward_weights" else A
        spoiled = x if not differentiable and rng.random() < 0.12 else None
        sizes = 1, power_of_two(max(operation.terms(RESULT), 1) ** -0.5)
        self.factors = []
        for side, name in enumerate("ab"):
            dtype = self.types[side]
            quantized = operation.sums and not is_float(dtype) and rng.random() < 0.75
            self.factors.append(
                leaves.operand(
                    name,
                    operation.shapes[side],
                    dtype,
                    sizes[side],
                    sums=operation.sums[side] if quantized else None,
                    spoiled=side == spoiled,
                )
            )
        if stock or (operation.sums and rng.random() < 0.7):
            self._draw_epilogue(leaves, differentiable)
        self.dtype = self._draw_result_type(rng, differentiable)

    def _draw_epilogue(self, leaves, differentiable):
        rng, axis = leaves.rng, None if self.stock else self.operation.channel_axis
        if not self.stock and rng.random() < 0.6:
            dtype = rng.choice([F32, F32, BF16, F16, I8, self.types[A]])
            self.bias = chains.bias(leaves, self.shape, axis, dtype)
        self.links = chains.draw(leaves, self.shape, axis, differentiable=differentiable)
        if not (differentiable or self.stock) and rng.random() < 0.1 + 0.4 * self._is_integer:
            self.requantizes = True
            leaves.scales("out_scale", leaves.blocks(self.shape), 1 / 32)
            leaves.zero_points("out_zero_point", leaves.blocks(self.shape), I8)

    @property
    def _is_integer(self):
        return not any(map(is_float, self.types))

    @property
    def _chain(self):
        return [self.bias] * bool(self.bias) + self.links

    @property
    def _is_fused(self):
        return self._chain or self.requantizes or any(factor.scale for factor in self.factors)

    def _draw_result_type(self, rng, differentiable):
        floats = [dtype for dtype in self.types if is_float(dtype)]
        if self.operation.is_drop_in:
            if rng.random() < 0.5 or self.types[A] == F64:
                return self.types[A]
            return self.options.setdefault("preferred_element_type", F32 if floats else I32)
        if self.operation.sums and rng.random() < 0.2:
            choices = [F32, BF16, F16] + [I8, U8, I32] * (not differentiable)
            choices = [I8, U8] if self.requantizes else choices
            return self.options.setdefault("out_dtype", rng.choice(choices))
        if self.requantizes:
            return I8 if is_float(self.types[A]) else self.types[A]
        if floats:
            return F64 if F64 in floats else np.dtype(jnp.promote_types(floats[0], floats[-1]))
        return F32 if self._is_fused else I32

    def __str__(self):
        steps = [link.name for link in self._chain] + ["out_scale"] * self.requantizes
        return f"{self.operation} with {self.options} and steps {steps}"

    def allow(self, *, winograd, tensor_cores):
        """Winograd's error follows a tile's largest values. Tensor cores truncate their sums."""
        self._tile_error = 2e-5 * winograd
        self._noise = unit(self.real_type) * (4 if tensor_cores else 1)

    def __call__(self, arrays):
        factors = [factor.build(arrays) for factor in self.factors]
        if self.stock:
            y = self.operation(*factors, module=lax, **self.options)
            for link in self.links:
                y = link.unfused(y, arrays)
            return {"y": y}
        fused = {name: arrays[name] for name in _FUSED_ARGUMENTS if name in arrays}
        if self.links:
            fused["post_ops"] = [
                link.post_op(*(operand.build(arrays) for operand in link.operands))
                for link in self.links
            ]
        y = self.operation(*factors, **self.options, **fused)
        return {"y": y.values if self.requantizes else y}

    def _contract(self, role, estimate, other_role, other, *, exact=False):
        """The third array, from an estimate of one and the values of another."""

        def add_up(x, power):
            weights = other if power == 1 else finite(other) ** 2
            return self.operation.contract({role: x, other_role: weights})

        if exact:
            return Estimate(add_up(estimate.value, 1))
        terms = self.operation.terms(A + B + RESULT - role - other_role)
        result = summed(add_up, estimate, terms, self._noise)
        if self._tile_error:
            largest = math.sqrt(add_up(finite(estimate.value) ** 2, 2).max(initial=0))
            result = result.widened(self._tile_error * largest)
        return result

    def _sums(self, arrays):
        a, b = (factor.real(arrays) for factor in self.factors)
        if self._is_integer:
            sums = self._contract(A, a, B, b.value, exact=True)
            if any(factor.scale for factor in self.factors) and not self.coarse:
                # Here the scales come first, so float64 itself rounds.
                sums = sums.widened(1e-12 * abs(sums.value).max(initial=1))
            return sums
        exact = self.coarse and all(map(is_float, self.types)) and not self._tile_error
        return self._contract(A, a, B, b.value, exact=exact)

    def _run(self, arrays, kept=lambda link, v: v):
        """The values before each step with its arguments, and the last value.

        `kept` rounds what goes into a step and what comes out."""
        v, stages = self._sums(arrays), []
        for _ in range(1 + sum(bool(factor.scale) for factor in self.factors)):
            v = v.rounded(self.real_type)
        for link in self._chain:
            arguments = link.arguments(arrays, self.shape, self.real_type)
            # XLA makes a selection of a product with a comparison, so there 0 * inf may be 0.
            is_false = bool(stages) and stages[-1][0].name in chains.COMPARISONS and v.value == 0
            stages.append((link, v := kept(link, v), arguments))
            v = kept(link, link.value(v, arguments, self.real_type))
            v = Estimate(v.value, np.where(is_false & np.isnan(v.value), np.inf, v.radius))
        return stages, v

    def value(self, arrays):
        """`{"y": (estimate, type)}`."""
        wraps = self.dtype == I32 or self.operation.is_drop_in
        if wraps and self._is_integer and not self._is_fused:
            sums = self._sums(arrays).value.astype(np.int64)
            return {"y": (Estimate(sums.astype(self.dtype)), self.dtype)}
        _, v = self._run(arrays)
        if self.requantizes:
            scale, zero_point = (
                Estimate(spread(arrays[name].shape, self.shape).gather(arrays[name].astype(F64)))
                for name in ("out_scale", "out_zero_point")
            )
            v = (v * through(np.reciprocal, scale).rounded(self.real_type)).rounded(self.real_type)
            v = (v + zero_point).rounded(self.real_type)
            v = Estimate(np.where(np.isnan(v.value), zero_point.value, v.value), v.radius)
        return {"y": (self._narrowed(v, self.dtype), self.dtype)}

    def _narrowed(self, v, dtype):
        """NumPy takes float64 to bf16 through f32, and the kernels need not."""
        return v.rounded(F32) if self.real_type == F64 and dtype in (BF16, F16) else v

    def variables(self, arrays):
        """The leaves that have a derivative."""
        operands = [*self.factors]
        operands += [x for link in self._chain if link.name != "dropout" for x in link.operands]
        return [x.real_part for x in operands if is_float(arrays[x.real_part].dtype)]

    def _slopes(self, arrays, names):
        """The result's derivative for the sums, and for each operand of a step among `names`."""
        later, slopes = Estimate(1.0), {}
        for link, v, arguments in reversed(self._run(arrays, self._kept)[0]):
            for index, operand in enumerate(link.operands, 1):
                if operand.real_part in names:
                    slopes[operand] = later * link.slope(index, v, arguments, self.real_type)
            slope = link.slope(0, v, arguments, self.real_type)
            later = self._kept(link, self._kept(link, later) * slope)
        return later, slopes

    def _kept(self, link, v):
        """As in plain JAX, a bf16 layer may differentiate a smooth activation or a gate in bf16."""
        is_narrow = self.types[A] == self.dtype == BF16 and link.name in (*chains.SMOOTH, "mul")
        return v.widened(unit(BF16) * (abs(v.value) + v.radius)) if is_narrow else v

    @property
    def _first_operand(self):
        link = self._chain[0] if self._chain else None
        return link.operands[0] if link and link.name == "add" else None

    def _weights_with_bias(self, arrays, names):
        """The weights, if the first step adds one float a feature, and both are differentiated.

        As in a Flax layer, the bias is then differentiated with the sums, in their type.
        """
        bias, weights = self._first_operand, self.factors[B]
        if not bias or bias.scale or not all(map(is_float, self.types)) or self.real_type == F64:
            return None
        name, shape = self.operation.name, self.operation.shapes[B]
        is_one_matrix = len(shape) >= 2 and math.prod(shape[:-2]) == 1
        if (name == "matmul" and not is_one_matrix) or (
            "convolution" in name and self.mapped_first
        ):
            return None
        parts = {bias.real_part, weights.real_part}
        sizes = np.broadcast_shapes(bias.real(arrays).value.shape, (1,) * len(self.shape))
        features, entries = (x[self.operation.channel_axis :][:1] for x in (self.shape, sizes))
        is_by_feature = entries == features and math.prod(sizes) == math.prod(features)
        return weights if is_by_feature and parts <= {*names} - self.mapped_first else None

    def tangent(self, arrays, dots):
        slope, slopes = self._slopes(arrays, dots)
        total, bias = Estimate(np.zeros(self.shape)), Estimate(0.0)
        if weights := self._weights_with_bias(arrays, dots):
            del slopes[self._first_operand]
            bias = self._first_operand.real(arrays, dots[self._first_operand.real_part])
        for side, factor in enumerate(self.factors):
            if factor.real_part in dots:
                dot, other = factor.real(arrays, dots[factor.real_part]), self.factors[1 - side]
                term = self._contract(side, dot, 1 - side, other.real(arrays).value)
                if factor is weights:
                    term = (term + bias).rounded(self.real_type)
                total = (total + self._stored(term)).rounded(self.real_type)
        total = (slope * self._stored(total)).rounded(self.real_type)
        for operand, slope in slopes.items():
            dot = operand.real(arrays, dots[operand.real_part]).rounded(self.real_type)
            total = (total + (slope * dot).rounded(self.real_type)).rounded(self.real_type)
        return self._narrowed(total, self.dtype)

    def _stored(self, derivative):
        """As in plain JAX, a derivative of the sums may have the result's type."""
        return derivative.rounded(self.dtype).rounded(self.real_type)

    def gradients(self, arrays, cotangent, names):
        slope, slopes = self._slopes(arrays, names)
        cotangent = Estimate(cotangent)
        found = {operand: cotangent * slope for operand, slope in slopes.items()}
        if self._weights_with_bias(arrays, names):
            found[self._first_operand] = self._stored(cotangent * slope)
        for side, factor in enumerate(self.factors):
            if factor.real_part in names:
                other = self.factors[1 - side].real(arrays).value
                found[factor] = self._contract(
                    RESULT, self._stored(cotangent * slope), 1 - side, other
                )
        return {x.real_part: self._pulled_back(x, arrays, found[x]) for x in found}

    def _pulled_back(self, operand, arrays, gradient):
        """From the gradient at each place that an operand reaches, to that for its leaf."""
        leaf = arrays[operand.real_part]
        if operand.scale or leaf.size != gradient.value.size:
            places = spread(operand.real(arrays).value.shape, gradient.value.shape)
            coefficients, view = operand.coefficients(arrays)

            def add_up(x, power):
                return view.scatter(
                    places.scatter(x).reshape(arrays[operand.values].shape) * coefficients**power
                )

            gradient = summed(
                add_up, gradient, gradient.value.size / max(leaf.size, 1), self._noise
            )
        radius = np.broadcast_to(gradient.radius, gradient.value.shape).reshape(leaf.shape)
        return self._narrowed(Estimate(gradient.value.reshape(leaf.shape), radius), leaf.dtype)


_FUSED_ARGUMENTS = ("bias", "out_scale", "out_zero_point")


def _has_own_argument(operation):
    return operation.name == "conv_transpose" and "feature_group_count" in operation.options
