"""The model client, the shell agent, and agents that are programs."""
