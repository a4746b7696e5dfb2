"""Code constructions and searches. Searches run a fixed number of steps, so a seed determines the result."""
