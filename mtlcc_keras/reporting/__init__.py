"""HTML pages, figures, colors and tables."""
