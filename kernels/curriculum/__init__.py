"""The posterior of each sample's pass rate, and drawing samples by it."""
