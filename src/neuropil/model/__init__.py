"""Nets that can run: their weights, their compiled programs and their files."""
