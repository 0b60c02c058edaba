"""Image sets with known shortcuts."""
