"""The results of `.trace`, `.lower` and `.compile`.

They are JAX's own where the program has the user's calling convention. Otherwise they are the
classes here, which translate arguments and results, and leave all else to JAX's.
"""

from __future__ import annotations

from typing import Any

import jax

from jax_xpu_dnn import compat
from jax_xpu_dnn.transform import static
from jax_xpu_dnn.transform.calling import nnx_state
from jax_xpu_dnn.transform.calling.arguments import Arguments
from jax_xpu_dnn.transform.calling.program import Program


def traced(program: Program, arguments: Arguments, carried: tuple[Any, ...]) -> Any:
    stage = program.trace(arguments)
    if program.takes_arguments_as_given and not program.results.is_packed(stage.out_info):
        return stage
    leaves = list(arguments.leaves)
    for i in {*range(len(leaves))} - {*program.roles.static}:
        leaves[i] = _abstract(leaves[i])
    return Traced(stage, program, carried, leaves)


def _abstract(leaf: Any) -> Any:
    if isinstance(leaf, (jax.ShapeDtypeStruct, jax.core.ShapedArray, jax.Ref)):
        return leaf
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


class _Stage:
    def __init__(
        self, stage: Any, program: Program, carried: tuple[Any, ...], leaves: list[Any]
    ) -> None:
        """`leaves` are those of the arguments, with types in place of the traced ones."""
        self._stage, self._program, self._carried, self._leaves = stage, program, carried, leaves

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stage"), name)

    @property
    def out_info(self) -> Any:
        return self._program.results.unpack(self._stage.out_info, self._leaves, update=False)


class Traced(_Stage):
    def lower(self, **options: Any) -> Lowered:
        if compat.lowers_for_export(options):
            raise TypeError(
                "jax.export takes an accelerated function only if it is no model, and its "
                "arguments and results hold only arrays: export jax.jit(accelerate(fn)) instead"
            )
        return Lowered(self._stage.lower(**options), self._program, self._carried, self._leaves)


class Lowered(_Stage):
    def compile(self, *args: Any, **options: Any) -> Compiled:
        stage = self._stage.compile(*args, **options)
        return Compiled(stage, self._program, self._carried, self._leaves)


class Compiled(_Stage):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the arguments that were lowered for, except those that were declared static."""
        program, positional = self._program, [*self._carried, *args]
        for parameter in program.signature.parameters:
            if parameter.declared and isinstance(parameter.key, str):
                kwargs = {parameter.key: self._leaves[parameter.leaves[0]], **kwargs}
            elif parameter.declared and isinstance(parameter.key, int):
                position = parameter.key + len(self._carried)
                positional.insert(position, self._leaves[parameter.leaves[0]])
        tree = tuple(positional), kwargs
        with nnx_state.arguments_scope(tree, program.has_objects) as flat:
            arguments = Arguments.of(tree, flat)
            self._check(arguments)
            operands, keywords = program.operands(arguments)
            return program.results.unpack(self._stage(*operands, **keywords), arguments.leaves)

    def _check(self, arguments: Arguments) -> None:
        signature = self._program.signature
        if arguments.treedef != signature.treedef:
            raise TypeError(
                "the arguments must have the pytree structure that was lowered for, and leave out "
                "those that static_argnums or static_argnames name"
            )
        fingerprints = signature.fingerprints(arguments.leaves, self._program.roles)
        for i in self._program.roles.static:
            given, lowered = arguments.leaves[i], self._leaves[i]
            if (
                static.is_array(given)
                or static.key(given) != static.key(lowered)
                or fingerprints.get(i) != self._program.fingerprints.get(i)
            ):
                raise TypeError(
                    f"the argument {signature.leaf_names[i]} is static, so it must stay as it was "
                    f"when the function was lowered, {lowered!r}, but it is now {given!r}"
                )
