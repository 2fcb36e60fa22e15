"""A run as one HTML file. `page` puts the parts together."""
