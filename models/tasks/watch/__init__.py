"""Follows live cameras, and tells when a thing is in view."""
