"""Open a slide, detect its tissue, plan its tiles and read their pixels."""
