"""DyKo and its baselines, behind one interface."""
