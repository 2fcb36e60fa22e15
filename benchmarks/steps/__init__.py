"""Timed training steps, of filterloop and of stock TRL."""
