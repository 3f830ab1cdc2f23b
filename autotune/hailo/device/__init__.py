"""HEFs, and HailoRT on a local or remote device."""
