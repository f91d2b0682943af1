"""Everything that forge keeps on disk, and all of its SQL."""
