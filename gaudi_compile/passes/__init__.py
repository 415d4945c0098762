"""Graph to graph. ``pipeline.py`` gives the order."""
