"""A module for each file format. `contents` tells the formats apart, and `loading`, one folder up, calls the reader."""
