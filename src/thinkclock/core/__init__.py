"""Values and pure functions that every command shares. No I/O."""
