"""What must be computed before an edit exists, for probes and remedies alike."""
