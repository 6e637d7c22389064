"""The harness imports this at its start, and uses it only once it has an engine."""
