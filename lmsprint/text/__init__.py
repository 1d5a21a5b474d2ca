"""Users' files to documents, tables, conversations and shards."""
