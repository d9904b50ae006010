"""`guardrail hook`: guards Claude Code through its hook events."""
