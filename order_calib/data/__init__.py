"""Reads scores, labels, names, weights and groups as people bring them."""
