"""One module for each family of file formats. Each yields rows, and holds only a few in memory at a time."""
