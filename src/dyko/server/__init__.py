"""The review app: a local web server over a project database, with its front end in `static/`."""
