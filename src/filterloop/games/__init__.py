"""Dialogue games, which clemcore plays in an interpreter of its own."""
