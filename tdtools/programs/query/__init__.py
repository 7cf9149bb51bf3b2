"""Tabulates the values of the tasks of many files."""
