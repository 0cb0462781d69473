"""Placeholder."""
def can_compact(bits): return False
