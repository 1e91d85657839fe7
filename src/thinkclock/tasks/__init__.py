"""Built-in families of tasks, and graders."""
