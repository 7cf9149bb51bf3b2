"""Compares programs: pairs their tasks, then their values by name."""
