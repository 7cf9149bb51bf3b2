"""What each task reads and writes, and which task wrote it."""
