"""HTML, PNG, SVG and GeoJSON output."""
