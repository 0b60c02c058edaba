"""What scans share: views of each image, the search for copies, and the learner. No torch."""
