"""Results in; figures, sentences, terminal tables and HTML out."""
