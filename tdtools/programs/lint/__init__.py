"""Rules, and running them over programs and over many files."""
