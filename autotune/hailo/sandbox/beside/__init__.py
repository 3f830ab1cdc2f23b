"""What runs beside a stage, wherever that is. It needs only Python 3.8 and its standard library."""
