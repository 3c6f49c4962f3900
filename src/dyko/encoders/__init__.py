"""Image encoders and text towers: their registry, checkpoints and networks."""
