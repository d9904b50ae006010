"""The state of one run: in memory, as JSON for a resume, and in its journal."""
