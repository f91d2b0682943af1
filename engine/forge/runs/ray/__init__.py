"""Runs blocks of rows as Ray tasks. Ray is imported only once `connection.connected` is entered.

The driver keeps the governed call, so the store, budget, limits, metrics and keys stay in one place.
"""
