"""The commands `launch` and `check`: running an agent's own program under the guard, and giving a verdict."""
