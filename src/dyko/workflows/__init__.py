"""One public function for each command: files in, files out.

Each module `<name>.py` defines the function `<name>`, which is exported as `dyko.<name>`.
"""
