"""Results as people see them: sentences, terminal tables, charts and pages."""
