"""Datasets: reading files, shaping rows and checking them."""
