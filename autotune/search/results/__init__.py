"""What a study's trials mean under a goal."""
