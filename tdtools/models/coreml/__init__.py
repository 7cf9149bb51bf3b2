"""Reading and rewriting Core ML models. coremltools is imported only once a package is opened."""
