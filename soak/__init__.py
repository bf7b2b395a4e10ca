"""Mixed load and faults against the real server, with every answer checked. See docs/operations.md."""
