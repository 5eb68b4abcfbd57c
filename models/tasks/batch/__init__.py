"""Asks one question of each of many files."""
