"""Self-contained HTML pages: no scripts, and nothing fetched."""
