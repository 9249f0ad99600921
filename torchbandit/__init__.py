"""Contextual bandits whose rewards drift."""
