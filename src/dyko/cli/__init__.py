"""The command layer: it parses, calls one workflow and prints."""
