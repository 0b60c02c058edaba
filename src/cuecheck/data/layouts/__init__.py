"""Published data sets as they unpack, each read into a manifest."""
