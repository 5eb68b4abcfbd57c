"""Checks that need what CI does not have."""
