"""For each script, the `Models` that its method is given."""
