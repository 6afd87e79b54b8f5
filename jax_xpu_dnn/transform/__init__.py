"""`accelerate` and `explain`.

A function is traced and flattened (`graph`); its contractions become our primitives
(`contractions`, `gradient_forms`) and absorb what follows them (`fusion`, `activations`); and the
result is run channels-last (`layout`), with less work between the layers (`pooling`, `sums`).
`rewrite` drives those passes through nested programs, `calling` gives them the calling convention,
and `report` describes the outcome.
"""
