"""Style transfer that needs no weights, and textures to transfer."""
