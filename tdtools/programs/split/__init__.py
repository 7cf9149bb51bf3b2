"""Cuts the tasks of a compiled program that are on the notch, as Apple's compiler cuts a layer."""
