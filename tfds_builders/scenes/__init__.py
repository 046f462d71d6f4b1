"""The builder for a user's own season: scenes with a label raster or labeled polygons."""
