"""Reading and rewriting an .mlpackage. coremltools is imported only once one is opened."""
