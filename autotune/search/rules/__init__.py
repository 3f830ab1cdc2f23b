"""What to try next. Every rule is a function of the stored study."""
