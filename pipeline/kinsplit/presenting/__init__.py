"""Reports as tables, charts and a page."""
