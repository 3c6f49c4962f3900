"""Utilities for every layer: errors, records, atomic files, the stored container, progress and k-means."""
