collect_ignore = ["drivers"]  # each imports a framework that only its own environment has
