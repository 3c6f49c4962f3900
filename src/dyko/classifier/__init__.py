"""The estimator, its explanations, and the model file."""
