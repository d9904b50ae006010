"""Scripted models on a small project, under the real guard."""
