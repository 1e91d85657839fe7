"""One Model protocol, the embedded engine, and the provider adapters."""
