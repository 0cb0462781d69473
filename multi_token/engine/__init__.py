"""Runs many completions at once on the same model code as training."""
