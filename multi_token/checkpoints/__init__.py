"""Saving, loading, importing and publishing models."""
