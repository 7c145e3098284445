"""A study's spec: its fields, how it is read from text, and the space that it searches."""
