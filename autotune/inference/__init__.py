"""Running an export. It is copied into each one, with the modules that it imports, and runs on Python 3.9."""
