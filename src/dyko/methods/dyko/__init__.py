"""DyKo, in a form that never projects or adapts every tile.

Shapes: N tiles of dimension d, M prototypes, K retrieved concepts each, C classes, H heads, n training bags.
"""
