"""What `flash-ladder run` does for `--set`, `--profile` and `--trace`."""
