"""`explain`: what `accelerate` makes of each convolution, matmul and norm, as a table."""

from __future__ import annotations

import dataclasses
import html
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import jax
from jax.extend.core import JaxprEqn

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import selection
from jax_xpu_dnn.core.call import Call
from jax_xpu_dnn.core.types import Shape
from jax_xpu_dnn.primitives import cpu_extras
from jax_xpu_dnn.transform.graph.graph import aval
from jax_xpu_dnn.transform.inspection import Inspector
from jax_xpu_dnn.transform.layer_names import Path, Sources, layer_names
from jax_xpu_dnn.transform.nested import why_not_entered
from jax_xpu_dnn.transform.passes import as_written, contractions

# The operations that consist of multiply-adds, by the start of their names.
_PRODUCTS = ("convolution", "normalized_convolution", "matmul", "attention")


def abbreviated(number: float) -> str:
    """With three digits and a prefix such as G, or nothing for 0."""
    number = float(f"{number:.3g}")
    power = sum(number >= 1000**i for i in range(1, 7))
    return f"{number / 1000**power:.3g} {' kMGTPE'[power]}".rstrip() if number else ""


def described(shapes: Sequence[Shape]) -> str:
    """The last is the result's."""
    *inputs, result = [f"[{','.join(map(str, shape))}]" for shape in shapes] or [""]
    return f"{' '.join(inputs)} -> {result}" if inputs else result


@dataclasses.dataclass(frozen=True)
class Record:
    """One operation. `shapes` has those of its factors, or of x and its scale, and its result."""

    op: str
    shapes: tuple[Shape, ...]
    backend: str
    kernel: str
    reason: str
    steps: tuple[str, ...] = ()  # The table shows them after the kernel.
    layer: str = ""
    flops: int = 0

    def _cells(self) -> tuple[str, ...]:
        is_open = jax.export.is_symbolic_dim(self.flops)
        flops = str(self.flops) if is_open else abbreviated(self.flops)
        what = self.layer, self.op, described(self.shapes), flops
        return *what, self.backend, self.kernel, self.reason


Row = TypeVar("Row", bound=Any)


class Table(list[Row]):
    """A list that prints as a table. Each row has a method `_cells`."""

    _headings: ClassVar[tuple[str, ...]]

    def __repr__(self) -> str:
        rows = [self._headings, *(record._cells() for record in self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, tuple("-" * width for width in widths))
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _bars(self, row: Row) -> Mapping[str, float]:
        """The lengths of the bars that a notebook draws behind a row's cells, by heading."""
        return {}

    def _repr_html_(self) -> str:
        longest = max((x for row in self for x in self._bars(row).values()), default=0)

        def cell(tag: str, text: str, bar: float | None = None) -> str:
            style = "text-align: left"
            if bar is not None:
                end = f"{100 * bar / (longest or 1):.1f}%"
                colours = f"#4c9be880 {end}, transparent {end}"
                style += f"; min-width: 12em; background: linear-gradient(to right, {colours})"
            # A notebook would read the text between two dollar signs as a formula.
            escaped = html.escape(text).replace("$", "<span>$</span>")
            return f'<{tag} style="{style}">{escaped}</{tag}>'

        def line(row: Row) -> str:
            cells = zip(row._cells(), map(self._bars(row).get, self._headings), strict=True)
            return f"<tr>{''.join(cell('td', *each) for each in cells)}</tr>"

        head = "".join(cell("th", text) for text in self._headings)
        body = "".join(map(line, self))
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


class Report(Table[Record]):
    _headings = ("layer", "op", "shapes", "FLOPs", "backend", "kernel", "reason")


def _multiply_adds_of_lax(eqn: JaxprEqn) -> Any:
    (_, rhs), numbers = (aval(x).shape for x in eqn.invars), eqn.params["dimension_numbers"]
    results = aval(eqn.outvars[0]).size
    if eqn.primitive.name == "dot_general":
        return results * math.prod(rhs[axis] for axis in numbers[0][1])
    terms = math.prod(rhs[axis] for axis in numbers.rhs_spec[1:])
    return results * terms // math.prod(eqn.params["lhs_dilation"])  # Holes do not count.


def _record_of_lax(eqn: JaxprEqn, callers: Sequence[JaxprEqn], layer: str, platform: str) -> Record:
    name, shapes = eqn.primitive.name, tuple(aval(x).shape for x in (*eqn.invars, *eqn.outvars))
    reasons = (*map(why_not_entered, callers), contractions.why_lax_keeps(eqn))
    reason = "; ".join(filter(None, reasons)) or as_written.reason(eqn, platform)
    op, flops = "matmul" if name == "dot_general" else "convolution", 2 * _multiply_adds_of_lax(eqn)
    return Record(op, shapes, "xla", f"lax.{name}", reason, (), layer, flops)


def _record_of_call(
    eqn: JaxprEqn,
    call: Call,
    layer: str,
    target: selection.Target,
    lists_all: bool,
    kernel_name: Callable[..., str],
) -> Record | None:
    operands = list(map(aval, eqn.invars))
    op, inputs = call.problem.listed_as, call.problem.explained_shapes(call.inputs(operands))
    if inputs is None and not lists_all:
        return None
    flops = 2 * call.problem.work(call.inputs(operands)) if op.startswith(_PRODUCTS) else 0
    mesh = operands[0].sharding.mesh
    if mesh.manual_axes:
        automatic = [size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes]
        target = dataclasses.replace(target, devices=math.prod(automatic))
    with compat.settings_of(eqn):
        call, operands = Call.types_as_it_runs(*cpu_extras.without(call, operands))
    choice = selection.select(call, operands, target)
    steps = (*call.problem.own_steps, *(step.name for step in call.steps))
    kernel = " + ".join([kernel_name(choice, call, operands), *steps])
    shapes = (*(inputs or ()), aval(eqn.outvars[0]).shape)
    return Record(op, shapes, choice.backend, kernel, choice.reason, steps, layer, flops)


def record_of(
    path: Path,
    layer: str,
    target: selection.Target,
    *,
    lists_all: bool = False,
    kernel_name: Callable[..., str] = selection.Choice.kernel_name,
) -> Record | None:
    """`lists_all` adds our calls between layers, such as sums and copies."""
    *callers, eqn = path
    if call := contractions.call_of(eqn):
        return _record_of_call(eqn, call, layer, target, lists_all, kernel_name)
    if contractions.is_lax_contraction(eqn):
        return _record_of_lax(eqn, callers, layer, target.platform)
    return None


def report_of(
    eqns: Sequence[JaxprEqn], target: selection.Target, sources: Sources | None = None
) -> Report:
    """For the equations of a program that has been rewritten."""
    named = layer_names(eqns, sources or Sources())
    return Report(filter(None, (record_of(*each, target) for each in named)))


def explain(fn: Callable[..., Any]) -> Callable[..., Report]:
    """A function of `fn`'s arguments that lists the operations of `accelerate(fn)`.

    Nothing is compiled or run, so `jax.ShapeDtypeStruct` may stand for an array. Each record has
    `op`, `shapes`, `backend`, `kernel`, `reason`, `steps`, `layer` and `flops`, and the list prints
    as a table.
    """
    if hasattr(type(fn), "_saved_report"):  # A loaded model has no equations to look at.
        return fn._saved_report  # type: ignore[attr-defined, no-any-return]
    inspector = Inspector(fn)

    def explained(*args: Any, **kwargs: Any) -> Report:
        traced = inspector.trace(args, kwargs)
        return report_of(traced.jaxpr.eqns, traced.target, traced.sources)

    return explained
