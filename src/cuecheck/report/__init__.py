"""An audit as HTML or terminal text."""
