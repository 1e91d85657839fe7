"""The public functions: each reads its input, calls the layers below, and returns a result."""
