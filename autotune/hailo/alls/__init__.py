"""Reading, checking and editing model scripts."""
