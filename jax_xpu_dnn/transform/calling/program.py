"""One `jax.jit` of the rewritten function, for one signature, platform and set of static values.

`jax.jit` gets an argument as the list of its traced leaves, which spares it a second flattening.
The stages of `.trace` and `.lower` show pytrees to users, so for them an argument without static
leaves is passed as it is.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import jax

from jax_xpu_dnn import compat
from jax_xpu_dnn.backends import cpu, xla_options
from jax_xpu_dnn.transform import outermost
from jax_xpu_dnn.transform.calling import contents, nnx_state, placement
from jax_xpu_dnn.transform.calling.arguments import Arguments, Parameter, Roles, Signature, Tree
from jax_xpu_dnn.transform.calling.options import Options, leaf_shardings
from jax_xpu_dnn.transform.calling.results import Results, ResultsWithUpdates
from jax_xpu_dnn.transform.context import Context
from jax_xpu_dnn.transform.graph.graph import distinct
from jax_xpu_dnn.transform.memory.keeper import Keeper
from jax_xpu_dnn.transform.memory.pool import Claim
from jax_xpu_dnn.transform.rewrite import run_rewritten


@dataclasses.dataclass(frozen=True)
class Function:
    """What programs know of the user's function. They refer to it weakly, so that it can go."""

    reference: Callable[[], Any]
    carried: int  # How many first arguments it brings along.
    name: str
    signature: inspect.Signature | None
    code: Any  # For the file and line in JAX's messages.


_FROM_TRACING = "_jax_xpu_dnn_from_tracing"


def may_need_values(error: Exception) -> bool:
    """Whether an error could come from tracing a number whose value the function needs.

    That is any error of the function's own while it is traced, or an int too large for JAX.
    """
    return isinstance(error, OverflowError) or _FROM_TRACING in vars(error)


class Program:
    def __init__(
        self,
        function: Function,
        options: Options,
        signature: Signature,
        roles: Roles,
        arguments: Arguments,
        *,
        keeps_pytrees: bool,
    ) -> None:
        self._function, self._options = function, options
        self.signature, self.roles = signature, roles
        self.platform = placement.platform(arguments.leaves, options)
        self.fingerprints = signature.fingerprints(arguments.leaves, roles)
        self._static = {i: arguments.leaves[i] for i in roles.static}

        # For each argument of `jax.jit`: None if it is the user's own, else the traced positions.
        self._operands: dict[Parameter, list[int] | None] = {}
        self._with_objects: list[Parameter] = []
        for parameter in signature.parameters:
            if nnx_state.holds_object(parameter.value(arguments.given, function.carried)):
                self._with_objects.append(parameter)
            traced = [i for i in parameter.leaves if i not in self._static]
            if self._is_plain(parameter) and (keeps_pytrees or len(traced) <= 1):
                self._operands[parameter] = None
            elif traced or (isinstance(parameter.key, int) and not parameter.declared):
                self._operands[parameter] = traced
        self._positional = [x for x in self._operands if isinstance(x.key, int)]
        self._keywords = {x.key: x for x in self._operands if isinstance(x.key, str)}
        self._donated = [
            x
            for x in self._operands
            if not x.is_carried and options.donated.has(x.key, signature.count)
        ]
        plain = filter(self._is_plain, signature.parameters)
        self.keeps_pytrees = all(self._operands[x] is None for x in plain)
        self._all_plain = [*self._operands.values()] == [None] * len(signature.parameters)

        self._shardings: dict[Parameter, Any] = {}
        if options.in_shardings is not None:
            given = [x for x in self._positional if not x.is_carried]
            self._shardings = dict(zip(given, options.argument_shardings(len(given)), strict=True))
        kind = ResultsWithUpdates if self._with_objects else Results
        self.results = kind(options.out_shardings)
        self.jitted: Any = compat.jit(self._named(self._rewritten), **self._jit_options(arguments))

        self._keeper = None
        if self.platform == "cpu" and not cpu.extension.error and not options.names_devices:
            self._keeper = Keeper(
                self.jitted, self._jit_with_spares, goes_with_function=not function.carried
            )
        others = {*roles.static, *roles.numbers}
        self._is_array = [i not in others for i in range(len(arguments.leaves))] if others else None

    def call(self, arguments: Arguments, claim: Claim) -> Any:
        args, kwargs = self.operands(arguments)
        arrays = leaves = arguments.leaves
        if self._keeper is None:
            return self.results.unpack(self.jitted(*args, **kwargs), leaves)
        if self._is_array:
            arrays = [*itertools.compress(leaves, self._is_array)]
        return self.results.unpack(self._keeper.call(args, kwargs, arrays, claim), leaves)

    def clear(self) -> None:
        self.jitted.clear_cache()
        if self._keeper is not None:
            self._keeper.clear()

    def _is_plain(self, parameter: Parameter) -> bool:
        """Whether JAX may be shown an argument as it is.

        JAX's caches keep the pytree structures that they see, so never that of the function.
        """
        is_hidden = parameter.is_carried or parameter in self._with_objects
        return not is_hidden and not any(i in self._static for i in parameter.leaves)

    @property
    def takes_arguments_as_given(self) -> bool:
        """Whether `jitted` has the user's calling convention, apart from its results."""
        undeclared = [x for x in self.signature.parameters if not x.declared]
        return self._operands == dict.fromkeys(undeclared)

    @property
    def has_objects(self) -> bool:
        return bool(self._with_objects)

    def static_values(self, arguments: Arguments) -> dict[str, Any]:
        """All that selects this program apart from the arrays' types, under names for users.

        An object that holds arrays counts as a new value each time.
        """
        signature, positions = self.signature, self.roles.static
        keys = signature.static_values(arguments.leaves, positions)
        return {
            f"the structure of the argument {x.name}, with its {len(x.leaves)} leaves,": x.treedef
            for x in signature.parameters
        } | {
            f"the argument {signature.leaf_names[i]}": object() if i in self.fingerprints else key
            for i, key in zip(positions, keys, strict=True)
        }

    def _named(self, run: Callable[..., Any], *first: str) -> compat.NamedFunction:
        names = [*first, *(x.name for x in self._positional)]
        return compat.NamedFunction(run, self._function.name, self._function.code, names)

    def _donation(self, added: int) -> dict[str, Any]:
        """The options for the user's donated arguments, and for some that are put before them."""
        positions = (i for i, x in enumerate(self._positional, added) if x in self._donated)
        return {
            "donate_argnums": [*range(added), *positions],
            "donate_argnames": [x.key for x in self._donated if isinstance(x.key, str)],
        }

    def _jit_with_spares(self, run: Callable[..., Any]) -> Any:
        options: dict[str, Any] = self._options.others | self._donation(1)
        return compat.jit(self._named(run, "_spares"), **options)

    def _jit_options(self, arguments: Arguments) -> dict[str, Any]:
        options = self._options.others | (self._donation(0) if self._donated else {})
        if self._shardings:
            options["in_shardings"] = [self._sharding(x, arguments) for x in self._positional]
        if self.results.shardings is not None:
            options["out_shardings"] = self.results.shardings
        return options

    def _sharding(self, parameter: Parameter, arguments: Arguments) -> Any:
        entry, traced = self._shardings.get(parameter), self._operands[parameter]
        if traced is None or entry is None or jax.tree_util.all_leaves([entry]):
            return entry
        value = parameter.value(arguments.given, self._function.carried)
        return leaf_shardings(entry, value, [arguments.leaves[i] for i in traced])

    def operands(self, arguments: Arguments) -> Tree:
        """The arguments of `jitted`."""
        if self._all_plain:
            return arguments.tree

        def operand(parameter: Parameter) -> Any:
            if (traced := self._operands[parameter]) is None:
                return parameter.value(arguments.tree, self._function.carried)
            if len(traced) == len(parameter.leaves):
                return arguments.leaves[parameter.leaves.start : parameter.leaves.stop]
            return [arguments.leaves[i] for i in traced]

        keywords = {key: operand(x) for key, x in self._keywords.items()}
        return tuple(map(operand, self._positional)), keywords

    def trace(self, arguments: Arguments) -> Any:
        args, kwargs = self.operands(arguments)
        return self.jitted.trace(*args, **kwargs)

    def trace_as_written(self, arguments: Arguments) -> Any:
        """Like `trace`, without the passes."""

        def run(operands: Tree) -> Any:
            args, kwargs = self._as_pytrees(*operands)
            return self._run(*args, **kwargs)

        self.trace(arguments)  # It fails in the way that tells which numbers must be static.
        with outermost.tracing():
            return compat.jit(run).trace(self.operands(arguments))

    def _rewritten(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = jax.tree.leaves((args, kwargs))
        args, kwargs = self._as_pytrees(args, kwargs)  # So that JAX's errors give a leaf's path.
        if leaves and not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return self._run(*args, **kwargs)  # `jax.debug_nans` is looking for a NaN's origin.
        structure: Any = None
        trace = None

        def flat(*args: Any, **kwargs: Any) -> list[Any]:
            nonlocal structure, trace
            results, structure = jax.tree.flatten(self._run(*args, **kwargs))
            trace = compat.current_trace()
            return results

        context = Context(self.platform)
        try:
            with outermost.tracing():
                jaxpr = jax.make_jaxpr(self._named(flat))(*args, **kwargs)
            if any(x.weak_type and not x.shape for x in jaxpr.in_avals if hasattr(x, "weak_type")):
                _check_callbacks(jaxpr, trace)
        except Exception as error:
            vars(error)[_FROM_TRACING] = True
            raise
        with xla_options.compiling_with(self._options.others):
            return structure.unflatten(run_rewritten(jaxpr, leaves, context))

    def _as_pytrees(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        keywords = {key: self._as_pytree(self._keywords[key], x) for key, x in kwargs.items()}
        return tuple(map(self._as_pytree, self._positional, args)), keywords

    def _as_pytree(self, parameter: Parameter, operand: Any) -> Any:
        is_flattened = self._operands[parameter] is not None and self._is_plain(parameter)
        return parameter.treedef.unflatten(operand) if is_flattened else operand

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        """The user's function, from the plain arguments and the others' traced leaves."""
        given = dict(zip(self._positional, args, strict=True))
        given |= {parameter: kwargs[key] for key, parameter in self._keywords.items()}
        leaves = dict(self._static)
        values = {}
        for parameter in self.signature.parameters:
            if self._is_plain(parameter):
                values[parameter] = given[parameter]
                continue
            traced = self._operands.get(parameter) or []
            leaves.update(zip(traced, given.get(parameter, []), strict=True))
            value = parameter.treedef.unflatten([leaves[i] for i in parameter.leaves])
            values[parameter] = value.value if parameter.declared else value
        if not isinstance(self.results, ResultsWithUpdates):
            return self.results.pack(self._call(values))

        holders = nnx_state.unflatten([values[x] for x in self._with_objects], inside=True)
        values.update(zip(self._with_objects, holders, strict=True))
        donated = {i for parameter in self._donated for i in parameter.leaves}
        return self.results.run(
            lambda: self._call(values),
            holders,
            [*map(self._shardings.get, self._with_objects)],
            {i: leaf for i, leaf in leaves.items() if i not in donated},
            donates=any(x in self._donated for x in self._with_objects),
        )

    def _call(self, values: dict[Parameter, Any]) -> Any:
        result = self._function.reference()(
            *(value for x, value in values.items() if isinstance(x.key, int)),
            **{x.key: value for x, value in values.items() if isinstance(x.key, str)},
        )
        trace = compat.current_trace()
        for i in self.roles.objects:
            held = contents.arrays_in([value := self._static[i]])
            if any(compat.belongs_to(trace, array) for array in held):
                raise TypeError(
                    f"fn stored a traced array in its argument {self.signature.leaf_names[i]}, of "
                    f"the type {contents.type_name(value)}, where it would be lost: return the "
                    "array instead, or keep it in a Flax nnx object"
                )
        return result


def _check_callbacks(jaxpr: Any, trace: Any) -> None:
    """A callback runs after the trace, so a number that it closes over must be static."""
    callbacks = list(map(compat.callback_of, distinct(jaxpr.eqns)))
    if contents.holds_tracer(callbacks, trace):
        raise TypeError("a callback closes over a traced array: pass that to it as an argument")
