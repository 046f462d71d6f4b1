"""Shared definitions that depend on no other package."""
