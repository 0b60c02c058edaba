"""What several remedies share: the edits that treat a cue, and the ways of training on them."""
