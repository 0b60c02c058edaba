"""Searches for the few frequencies that a model needs to predict a class."""
