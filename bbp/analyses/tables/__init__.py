"""Results and profiles as tables, for the terminal, Markdown, LaTeX and the report."""
