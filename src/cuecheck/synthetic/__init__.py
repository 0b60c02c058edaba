"""The data sets that `cuecheck make` writes."""
