"""Programs as graphs: reading, matching, rebuilding and running them."""
