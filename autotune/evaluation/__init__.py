"""Running a pipeline on the held-out samples, and scoring its predictions."""
