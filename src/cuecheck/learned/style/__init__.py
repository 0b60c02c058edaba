"""Style transfer that needs a network, the styles, and the stylised images once drawn."""
