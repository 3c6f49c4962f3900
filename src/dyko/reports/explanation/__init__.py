"""The output of `explain`: an index page, and a page, a PNG and a GeoJSON file for each slide."""
