"""Generate the demo's synthetic cohort. It contains no real tissue."""
