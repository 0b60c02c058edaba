"""The scorecard: its experiments, their saved results, and the page drawn from them."""
