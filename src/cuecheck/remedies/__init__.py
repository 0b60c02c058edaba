"""The remedies that treat no cue in particular. A cue's own remedies are in its folder."""
