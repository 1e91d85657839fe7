"""One World protocol, the built-in worlds, and adapters."""
