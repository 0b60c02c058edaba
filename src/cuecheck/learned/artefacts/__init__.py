"""The search for small marks that carry a class's prediction."""
