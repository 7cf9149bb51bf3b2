"""Tables of timings: `bench` writes them on a Mac, and `fit` reads a profile from them."""
