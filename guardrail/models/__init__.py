"""The guard's own model calls, and what any model call costs."""
