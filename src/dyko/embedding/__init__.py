"""Slides to bags: the cache, the workers and the cluster."""
