"""The loaders of each model family, which `dyko.encoders.loading` imports on demand."""
