"""Few-shot cross-validation: draws, fits, metrics and intervals."""
