"""Where an agent works: a sandboxed folder, or a mini-swe-agent environment."""
