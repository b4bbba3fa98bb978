"""What the analyses share for showing results: phrases, tables, the style of figures, and the HTML templates."""
