"""What `jax.profiler` records, and how XLA prints a program."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_xpu_dnn import compat


def test_events_lead_to_instructions_and_those_to_their_scopes():
    def waves(x):
        # Without the sort, newer versions of XLA compile the whole loop as one instruction.
        return jax.lax.fori_loop(0, 3, lambda _, x: jnp.sin(jnp.sort(x)), x)

    x = jax.device_put(np.ones((512, 256), np.float32), jax.devices("cpu")[0])
    marked = compat.map_equations(
        jax.make_jaxpr(waves)(x), lambda eqn: compat.in_scope(eqn, f"in_{eqn.primitive.name}")
    )
    function, constants = compat.with_constants_as_inputs(marked)
    function.__name__ = "waves"
    compiled = jax.jit(function).lower(*constants, x).compile()
    events = compat.record_events("jit_waves", lambda: compiled(*constants, x), 2)
    instructions = {each.name: each for each in compat.instructions(compiled.as_text())}
    sines = [each for each in events if "in_sin" in instructions[each.instruction].scopes]
    assert (len(sines), len({each.run for each in sines})) == (6, 2), "events have another form"
    assert all(each.start < min(each.end, each.latest_end) for each in sines)
    assert any(each.latest_end != each.end for each in events), "ends have another name"
    sine = instructions[sines[0].instruction]
    assert [sine.size, *(instructions[name].size for name in sine.operands)] == [x.nbytes] * 2
    assert "sine" in [each.opcode for each in (sine, *sine.fused)]


def test_the_sizes_of_all_types():
    text = """%main (a: f32[]) -> f32[] {
  %a = (pred[3]{0}, /*index=1*/bf16[2,5]{1,0}, s4[8]{0:E(4)}, f8e4m3fn[7]{0}, f64[]) parameter(0)
}"""
    assert [each.size for each in compat.instructions(text)] == [3 + 20 + 4 + 7 + 8]
