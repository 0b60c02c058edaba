"""What several cues draw with: colour, spectra, swaps and pattern matching."""
