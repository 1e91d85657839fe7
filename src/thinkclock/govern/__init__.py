"""One request held to its deadline."""
