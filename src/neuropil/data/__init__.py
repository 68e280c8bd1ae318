"""From what users pass as data to checked batches."""
