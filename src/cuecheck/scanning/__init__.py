"""What scans are built from. Nothing here imports torch."""
