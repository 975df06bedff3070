"""The polynomial surrogate of the model, and its error."""
