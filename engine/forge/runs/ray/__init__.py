"""Runs blocks of rows on Ray actors. Ray is imported only once `connection.connected` is entered.

The driver keeps the store. It makes the governed calls too, unless `--worker-calls` moves them to the
workers, which then hold leases on the run's budget and limits.
"""
