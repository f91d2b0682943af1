"""Plain types, Protocols, hook specs and small helpers. Importing them loads no heavy library."""
