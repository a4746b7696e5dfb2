"""Commands other than a single run: sweeps, comparisons, analyses, exports and the doctor."""
