"""Array tools for fixed shapes: masked statistics, packed loops and resizing."""
