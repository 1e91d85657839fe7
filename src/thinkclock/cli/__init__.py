"""The command line, built from the public functions. Heavy imports wait for a command."""
