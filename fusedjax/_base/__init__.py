"""What any part may use: argument checks, dtypes, sequences and `Axes`."""
