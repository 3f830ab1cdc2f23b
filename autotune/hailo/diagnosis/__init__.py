"""What a compiler's log means."""
