"""Audits side by side: the matrix of changes, the recommendation, and their page."""
