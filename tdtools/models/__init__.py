"""Readers of models. They yield layers, and give no advice."""
