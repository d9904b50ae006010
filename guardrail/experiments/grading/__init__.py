"""Decide whether a trial succeeded."""
