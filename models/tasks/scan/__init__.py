"""Watches footage of any length."""
