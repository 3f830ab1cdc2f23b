"""autotune's own quantizer, for previews and for ranking layers."""
