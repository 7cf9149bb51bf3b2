"""Runs arm64 code on values whose every bit says where it came from."""
