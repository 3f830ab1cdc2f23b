"""The preview: real accuracy on autotune's own quantizer, a rough FPS, and no HEF."""
