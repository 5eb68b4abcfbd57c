"""The boxes and points in an answer, in the pixels of the pictures that were asked about."""
