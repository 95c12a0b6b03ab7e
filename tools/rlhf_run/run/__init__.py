"""Steps, processes, checkpoints and logs."""
