"""Bags, feature files, label tables and splits."""
