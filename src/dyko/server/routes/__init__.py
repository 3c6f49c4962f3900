"""The HTTP routes. They parse requests, call the project or the model, and encode the result."""
