"""What several probes share: paired measures, pictures, checked masks and further image sets."""
