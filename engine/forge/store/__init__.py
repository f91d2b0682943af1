"""Everything that forge keeps on disk: replies, batches, runs, chats and temporary files."""
