"""Running the compiler's stages on Dask workers."""
