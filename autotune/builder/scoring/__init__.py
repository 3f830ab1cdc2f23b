"""The one stage that scores a pipeline, whatever runs it."""
