"""`accelerate` and `explain`. docs/architecture.md lists the passes in their order.

`calling` gives the calling convention. `rewrite` takes a `graph` through the `passes`, in `nested`
programs too, and `report` describes the outcome.
"""
