"""autotune's own quantizer. The preview scores it, and the ranking of layers probes it."""
