"""Running stages: on this machine, or on a Dask cluster."""
