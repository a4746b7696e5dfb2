"""The `linear`, `mlp` and `paper` heads, whose weights are stacked along a leading column axis."""
