"""Studies, trials and logs as text, tables and JSON rows."""
