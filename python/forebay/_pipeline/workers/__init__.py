"""Worker processes, for any loader: starting and ending them, and what they send back."""
