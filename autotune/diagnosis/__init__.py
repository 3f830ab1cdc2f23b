"""Reading compiler logs: what happened, how to fix it, and when to stop a compile."""
