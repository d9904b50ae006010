"""Whether the work is right: the check, the results of single tests, and the judge."""
