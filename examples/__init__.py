"""Programs to run and read: a demo, and a network in int8."""
