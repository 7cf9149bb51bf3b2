"""Recovers register fields from the arm64 accessors in Apple's compiler.

LIEF and Capstone are slow to load, so import these modules late.
"""
