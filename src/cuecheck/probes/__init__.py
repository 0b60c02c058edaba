"""One module or package for each probe."""
