"""How `accelerate` is called: everything around the rewriting that makes it stand in for `jax.jit`.

| module      | job |
| `wrapper`   | The object that users hold. |
| `options`   | The options of `jax.jit`, and the arguments that they name. |
| `lifetime`  | Which wrappers share compiled programs, and when those are freed. |
| `dispatch`  | Finds or makes the program for a call, and decides which numbers are static. |
| `arguments` | One call's arguments as leaves, and which leaves are static. |
| `placement` | The platform that a call will run on. |
| `program`   | A `jax.jit` of the rewritten function, for one platform and set of static values. |
| `results`   | What the function returns, on its way through `jax.jit`. |
| `stages`    | The results of `.trace`, `.lower` and `.compile`. |
| `nnx_state` | Flax nnx objects, which are updated in place. |
| `contents`  | The arrays inside objects that are not pytrees. |
"""
