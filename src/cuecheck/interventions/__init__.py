"""Label-preserving edits of one cue."""
