"""Which backend runs a call and why, and each backend's lowering."""
