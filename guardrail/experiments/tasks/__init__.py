"""The tasks of an experiment, read from folders or JSON Lines."""
