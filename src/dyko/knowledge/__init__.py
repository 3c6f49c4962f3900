"""Tasks, concept banks, annotations and class descriptions."""

# Defined here, since the command layer needs them without importing PyTorch.
DEFAULT_BANK_SIZE = 1000
MAX_BANK_SIZE = 5000  # the memory for clustering grows with its square
