"""Configs that ship with filterloop."""

from pathlib import Path

RECIPES = {file.stem: file for file in sorted(Path(__file__).parent.glob("*.yaml"))}
