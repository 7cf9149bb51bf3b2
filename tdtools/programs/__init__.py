"""Everything about compiled programs and their task descriptors."""
