"""Measures, their intervals, and the rules that turn them into verdicts."""
