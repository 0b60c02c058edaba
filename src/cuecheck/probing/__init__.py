"""What probes are built from: paired edits, donors, masks, attribution and causes."""
