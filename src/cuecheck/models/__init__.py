"""The classifier wrapper and the ways of loading one."""
