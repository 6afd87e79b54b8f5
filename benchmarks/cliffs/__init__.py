"""`accelerate` beside `jax.jit` on random problems, to find where "auto" chooses badly."""
